"""Errors of the two Kubernetes clients, kubernetes and kubernetes_asyncio."""

import json
from typing import Any

import attrs

from holdoff.core.failure import Failure
from holdoff.readers.http import answer, message_of
from holdoff.readers.plain import read_hidden_fault


def read_api_exception(error: Any) -> Failure | None:
    if not isinstance(error.status, int) or error.status < 400:
        return read_hidden_fault(error, error.__context__)  # a fault of TLS has the status 0
    said = _status_object(error.body)
    failure = answer(
        error.status, message_of(error, said.get("message") or error.body), error.headers, said.get("reason")
    )
    wait = details.get("retryAfterSeconds") if isinstance(details := said.get("details"), dict) else None
    if failure.retry_after is None and type(wait) is int and 0 < wait < 2**31:
        return attrs.evolve(failure, retry_after=wait)
    return failure


def _status_object(body: Any) -> dict[str, Any]:
    """The `Status` object in a body. Empty if the answer came from a proxy, or from a watch."""
    try:
        said = json.loads(body)
    except (TypeError, ValueError, RecursionError):
        return {}
    return said if isinstance(said, dict) else {}
