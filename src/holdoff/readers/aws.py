"""The errors of botocore and boto3."""

from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.http import answer
from holdoff.readers.plain import service_code, text_of
from holdoff.readers.sdks import read_hidden_fault


def read_botocore_answer(error: Any) -> Failure | None:
    said, metadata = (error.response.get(part) or {} for part in ("Error", "ResponseMetadata"))
    status, name = metadata.get("HTTPStatusCode"), said.get("Code")
    if isinstance(status, int) and status >= 400:
        return answer(status, text_of(error), metadata.get("HTTPHeaders"), name)
    return service_code(name, text_of(error))  # in an event stream, or in the body of a 200


def read_boto3_upload_error(error: BaseException) -> Failure | None:
    """Read the client's error that boto3's `upload_file` hides behind its own."""
    return read_botocore_answer(error.__context__) if hasattr(error.__context__, "operation_name") else None


def read_botocore_fault(error: Any) -> Failure | None:
    return read_hidden_fault(error, getattr(error, "kwargs", {}).get("error"))
