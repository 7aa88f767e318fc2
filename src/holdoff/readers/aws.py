"""The errors of botocore and boto3."""

from collections.abc import Iterable
from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.http import answer
from holdoff.readers.plain import service_code, text_of
from holdoff.readers.sdks import read_hidden_fault

#: The adapter sets this in a response's metadata. Only it has the service's model, which says what may be retried.
RETRYABLE = "Retryable"
# Why DynamoDB cancels a transaction, where that has nothing to do with what the transaction asked for.
_CONTENTION = ("ThrottlingError", "ProvisionedThroughputExceeded", "RequestLimitExceeded", "TransactionConflict")


def read_botocore_answer(error: Any) -> Failure | None:
    said, metadata = (error.response.get(part) or {} for part in ("Error", "ResponseMetadata"))
    status, name = metadata.get("HTTPStatusCode"), said.get("Code")
    if isinstance(status, int) and status >= 400:
        return answer(status, _message_of(error, metadata), metadata.get("HTTPHeaders"), name)
    return service_code(name, text_of(error))  # in an event stream, or in the body of a 200


def read_boto3_upload_error(error: BaseException) -> Failure | None:
    return None if (hidden := behind_upload_error(error)) is None else read_botocore_answer(hidden)


def behind_upload_error(error: BaseException) -> BaseException | None:
    """The client's error that boto3's `upload_file` hides behind its own."""
    return error.__context__ if hasattr(error.__context__, "operation_name") else None


def read_botocore_fault(error: Any) -> Failure | None:
    return read_hidden_fault(error, getattr(error, "kwargs", {}).get("error"))


def _message_of(error: Any, metadata: dict[str, Any]) -> str:
    """Its text, and the facts that have no code of their own, for patterns to see."""
    message = text_of(error)
    if reason := _chief_reason(error.response.get("CancellationReasons") or ()):
        message = f"{message} (because of {reason})"
    return f"{message} (botocore would retry)" if metadata.get(RETRYABLE) else message


def _chief_reason(reasons: Iterable[dict[str, str]]) -> str | None:
    """Each item of a cancelled transaction has a reason. One that is about the item itself outweighs contention."""
    codes = {code for reason in reasons if (code := reason.get("Code", "None")) != "None"}
    return next((code for code in (*sorted(codes.difference(_CONTENTION)), *_CONTENTION) if code in codes), None)
