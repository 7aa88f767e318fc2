"""Bodies: whether a request's can be sent again, and a response's as it is read ahead or timed by `within`."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from holdoff.adapters.http.bodies import ERROR_BODY_BYTES, KeptBody, check_time, time_to_read
from holdoff.adapters.httpx.libraries import with_bases


def rewinds_itself(body: Any) -> bool:
    """Whether it is multipart, and httpx can rewind all of its files."""
    if not hasattr(body, "boundary"):
        return False
    files = [field.file for field in body.fields if hasattr(field, "file")]
    return all(isinstance(file, bytes | str) or (hasattr(file, "seekable") and file.seekable()) for file in files)


def can_be_sent_twice_at_once(library: Any, body: Any) -> bool:
    if hasattr(body, "boundary"):  # a file has only one position
        return all(isinstance(getattr(field, "file", b""), bytes | str) for field in body.fields)
    return isinstance(body, library.ByteStream)


class _UnreadBody:
    """Reading it raises what asking for an unread response's `content` does."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __iter__(self) -> Iterator[bytes]:
        raise self._library.ResponseNotRead


def keep_body(library: Any, response: Any) -> KeptBody:
    body: KeptBody = as_stream(library, KeptBody)(response.stream, library.TransportError)
    response.stream = body
    return body


def start_of(library: Any, response: Any) -> bytes:
    """What has been read of the body, as far as it can be uncompressed."""
    if not isinstance(response.stream, KeptBody):
        return getattr(response, "_content", b"")
    stream, start = library.ByteStream(bytes(response.stream.start)), b""
    with contextlib.suppress(library.DecodingError):
        for chunk in library.Response(response.status_code, headers=response.headers, stream=stream).iter_bytes():
            if len(start := start + chunk) > ERROR_BODY_BYTES:
                break
    return start


def copy_to_read(library: Any, response: Any) -> Any:
    """The response as a reader may have it: with what has been kept of its body, uncompressed, and no more."""
    if response.is_closed:
        return response
    parts = {"headers": response.headers, "extensions": response.extensions, "request": response.request}
    if isinstance(response.stream, KeptBody):
        with contextlib.suppress(library.DecodingError):
            return library.Response(response.status_code, content=bytes(response.stream.start), **parts)
    return library.Response(response.status_code, stream=as_stream(library, _UnreadBody)(library), **parts)


def as_stream(library: Any, cls: type) -> Any:
    return with_bases(cls, library.SyncByteStream, library.AsyncByteStream)


class BodyTimeouts(dict[str, Any]):
    """The caller's own time-outs. httpcore gets one as the body is read, and `within` caps it if that is in force."""

    def get(self, phase: str, default: Any = None) -> Any:
        return time_to_read(super().get(phase, default))


class TimedBody:
    """A body that times out when `within` does."""

    def __init__(self, library: Any, stream: Any) -> None:
        self._library, self._stream = library, stream

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            check_time(self._library.ReadTimeout)
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            check_time(self._library.ReadTimeout)
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()
