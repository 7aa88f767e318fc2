"""Responses of httpx, requests, aiohttp and urllib, with `Retry-After`."""

import re
from datetime import UTC
from typing import Any

from holdoff import clock
from holdoff.core.failure import Failure, as_read

_BODY_BYTES = 4096


def read_response(response: Any) -> Failure | None:
    """`http:STATUS` for a response of 400 or above, otherwise None. Fits `retry(..., read_result=)`.

    The message is the reason phrase, and the start of the body if that has been read. The URL is left out,
    since it may hold a secret.
    """
    status = _first(response, "status_code", "status")
    if not isinstance(status, int):
        raise TypeError(f"{type(response).__name__} is not an HTTP response: it has no status")
    return _failure(status, response) if status >= 400 else None


def read_error_with_response(error: Any) -> Failure | None:
    status = getattr(error.response, "status_code", None)
    return _failure(status, error.response) if isinstance(status, int) else None


def status_unless_hinted(error: Any) -> int | None:
    status = getattr(error.response, "status_code", None)
    return status if isinstance(status, int) and not _has_hint(error.response) else None


def _has_hint(response: Any) -> bool:
    headers = getattr(response, "headers", None)
    return headers is not None and "Retry-After" in headers  # httpx is slow to `get` what is not there


def _failure(status: int, response: Any) -> Failure:
    message = str(_first(response, "reason_phrase", "reason", "message") or "")
    # The public accessors would read a streamed body, which belongs to the caller.
    body = _first(response, "_content", "_body")
    if body and isinstance(body, bytes):
        message = f"{message}: {body[:_BODY_BYTES].decode(errors='replace').strip()}".removeprefix(": ")
    return as_read(
        f"http:{status}", message, retry_after=_retry_after(response.headers) if _has_hint(response) else None
    )


def _first(thing: Any, *names: str) -> Any:
    for name in names:
        if (value := getattr(thing, name, None)) is not None:
            return value
    return None


def _retry_after(headers: Any) -> float | None:
    value = str(headers.get("Retry-After") or "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return min(float(value), 1e18)
    if not value or (at := _date(value)) is None:
        return None
    # Against the server's own clock where it gives one, so that skew does not count.
    now = _date(str(headers.get("Date") or ""))
    return max(0.0, at - (clock.current.utc() if now is None else now))


def _date(text: str) -> float | None:
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
