"""Errors of grpcio (sync and aio), grpclib and Connect, with the server's pushback."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from holdoff.core import codes
from holdoff.core.failure import Failure, as_read

_PUSHBACK = "grpc-retry-pushback-ms"
_DETAILS = "grpc-status-details-bin"
_RETRY_INFO = "google.rpc.RetryInfo"


def read_rpc_error(error: Any) -> Failure | None:
    if not callable(getattr(error, "code", None)):
        return None  # a bare RpcError has no status
    pushback, details = None, None
    for key, value in _call(error, "trailing_metadata") or ():
        if key == _PUSHBACK:
            pushback = value
        elif key == _DETAILS:
            details = _status_details(value)
    return _failure(error.code(), _call(error, "details"), pushback, details)


def read_grpclib_error(error: Any) -> Failure:
    known = (detail for detail in error.details or () if hasattr(detail, "DESCRIPTOR"))
    details = ((detail.DESCRIPTOR.full_name, detail.SerializeToString()) for detail in known)
    return _failure(error.status, error.message, None, details)


def read_connect_error(error: Any) -> Failure:
    details = (
        (detail.type_url, detail.value) if hasattr(detail, "type_url") else (detail.type_name, detail.message_bytes)
        for detail in error.details
    )
    return _failure(error.code, error.message, None, details)


def _call(error: Any, method: str) -> Any:
    found = getattr(error, method, None)
    return found and found()


@functools.lru_cache(maxsize=64)
def _code(name: object) -> str:
    return codes.canonical(f"grpc:{name}")


def _failure(
    status: Any, message: object, pushback: str | None, details: Iterable[tuple[str, bytes]] | None
) -> Failure:
    code, text = _code(getattr(status, "name", status)), str(message or "")
    if pushback is None:
        return as_read(code, text, retry_after=None if details is None else _retry_info(details))
    if re.fullmatch(r"\+?[0-9]{1,10}", pushback) and int(pushback) < 2**31:
        return Failure(code, text, retry_after=int(pushback) / 1000)
    return Failure(code, text, no_retry=True)  # gRFC A6: negative or unreadable


def _status_details(status: bytes) -> Iterator[tuple[str, bytes]]:
    """The type and the bytes of each detail in a `google.rpc.Status`."""
    for number, detail in _fields(status):
        if number == 3:
            packed = dict(_fields(detail))
            yield packed.get(1, b"").decode(), packed.get(2, b"")


def _retry_info(details: Iterable[tuple[str, bytes]]) -> float | None:
    try:
        for type_name, message in details:
            if type_name.rpartition("/")[2] == _RETRY_INFO:
                delay = dict(_fields(dict(_fields(message))[1]))
                seconds, nanos = delay.get(1, 0), delay.get(2, 0)
                return float(seconds + nanos / 1e9) if max(seconds, nanos) < 2**63 else None  # else negative
    except (LookupError, TypeError, ValueError, AttributeError):
        pass  # a garbled detail is no hint, and must not hide the error that it came with
    return None


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Protobuf's integer and byte fields. Three nested messages do not justify a dependency on protobuf."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        value, at = _varint(message, at)
        if tag & 7 == 0:
            yield tag >> 3, value
        elif tag & 7 == 2:
            yield tag >> 3, message[at : at + value]
            at += value
        else:
            raise ValueError("unexpected wire type")


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for size in range(10):
        value |= (message[at + size] & 0x7F) << (7 * size)
        if message[at + size] < 0x80:
            return value, at + size + 1
    raise ValueError("varint too long")
