"""Errors of google-api-core, over gRPC or REST."""

import re
from typing import Any

import attrs

from holdoff.core.failure import Failure
from holdoff.readers.grpc import read_rpc_error
from holdoff.readers.http import answer
from holdoff.readers.plain import service_code


def read_call_error(error: Any) -> Failure | None:
    if (over_grpc := read_rpc_error(error.response)) is not None:
        return attrs.evolve(over_grpc, cause=service_code(_reason(error)))
    if not isinstance(error.code, int) or error.code < 400:
        return None
    failure = answer(error.code, str(error.message), getattr(error.response, "headers", None), _reason(error))
    if failure.retry_after is None:
        for detail in error.details:  # a RetryInfo, as JSON
            if isinstance(detail, dict) and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?s", str(detail.get("retryDelay"))):
                return attrs.evolve(failure, retry_after=float(detail["retryDelay"][:-1]))
    return failure


def _reason(error: Any) -> object:
    """The service's own code: from an ErrorInfo, or else from the list that older APIs such as Storage give."""
    listed = (each.get("reason") for each in error.errors if isinstance(each, dict))
    return getattr(error, "reason", None) or next(listed, None)
