"""Clients that say that their own retries are used up. A policy's patterns for `gave_up:` judge that."""

from typing import Any

from holdoff.core.failure import Failure, as_read
from holdoff.core.outcome import own_give_up
from holdoff.readers.aws import behind_upload_error


def read_botocore_answer(error: Any) -> Failure | None:
    metadata = error.response.get("ResponseMetadata") or {}
    # A client whose retries are off also says that it has reached its last attempt.
    is_spent = metadata.get("MaxAttemptsReached") and metadata.get("RetryAttempts")
    return _gave_up("botocore") if is_spent or metadata.get("RetryQuotaReached") else None


def read_boto3_upload_error(error: BaseException) -> Failure | None:
    """`upload_file` hides the client's error, and with it any give-up of a policy that is installed in the client."""
    if (hidden := behind_upload_error(error)) is None:
        return None
    if gave_up := own_give_up(hidden):
        return _gave_up(gave_up.policy, f"by rule {gave_up.rule}")
    return read_botocore_answer(hidden)


def read_botocore_fault(error: Any) -> Failure | None:
    """Of botocore's faults of the network, only a lost connection keeps its request."""
    counts = (getattr(error.request, "context", None) or {}).get("retries", {})
    return _gave_up("botocore") if 1 < counts.get("attempt", 0) == counts.get("max") else None


def read_llm_error(error: Any) -> Failure | None:
    """For openai and anthropic. One that has retried, and raises what it would retry, has no retry left."""
    status = getattr(error, "status_code", None)
    is_lost = any(cls.__name__ == "APIConnectionError" for cls in type(error).__mro__)
    would_retry = is_lost or (status and (status in (408, 409, 429) or status >= 500))
    if would_retry and is_own_retry(getattr(error, "request", None)):
        return _gave_up("anthropic" if type(error).__module__.startswith("anthropic") else "openai")
    return None


def read_google_error(error: Any) -> Failure:
    return _gave_up("google")


def is_own_retry(request: Any) -> bool:
    """Whether a request says that it is its client's own retry, as those of openai and anthropic do."""
    return bool(getattr(request, "headers", {}).get("x-stainless-retry-count", "0") != "0")


def _gave_up(who: str, how: str = "by its own retries") -> Failure:
    return as_read(f"gave_up:{who}", how)
