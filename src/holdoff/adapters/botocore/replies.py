"""The error that a reply amounts to, with what botocore's own retries knew of it."""

import sys
import zlib
from typing import Any

from botocore.exceptions import ChecksumError
from botocore.retries.standard import RetryContext, StandardRetryConditions

from holdoff.readers.aws import RETRYABLE

_BOTOCORE = StandardRetryConditions(max_attempts=sys.maxsize)


def error_in(reply: tuple[Any, dict[str, Any]], operation: Any, exceptions: Any) -> Exception | None:
    """What the client would raise. None for a success, and for a redirect, which is no failure of the service."""
    http, parsed = reply
    if damage := _damage_to(http, operation):
        return damage
    if http.status_code < 400:
        return None
    if _BOTOCORE.is_retryable(RetryContext(1, operation, parsed, http)):
        parsed.setdefault("ResponseMetadata", {})[RETRYABLE] = True
    said = parsed.get("Error", {})
    shape = said.get("QueryErrorCode") if operation.service_model.service_name == "sqs" else None  # as its client does
    return exceptions.from_code(shape or said.get("Code"))(parsed, operation.name)  # type: ignore[no-any-return]


def _damage_to(http: Any, operation: Any) -> Exception | None:
    """botocore checks DynamoDB's replies only as a part of its own retries."""
    if operation.service_model.service_name != "dynamodb" or (expected := http.headers.get("x-amz-crc32")) is None:
        return None
    if expected.strip() == (actual := str(zlib.crc32(http.content))):
        return None
    return ChecksumError(checksum_type="crc32", expected_checksum=expected, actual_checksum=actual)  # type: ignore[no-any-return]
