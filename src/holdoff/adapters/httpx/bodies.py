"""Bodies: whether a request's can be sent again, and a response's as it is read ahead or timed by `within`."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

from holdoff import clock
from holdoff.adapters.http.exchange import for_a_socket
from holdoff.adapters.httpx.libraries import with_bases
from holdoff.core.values import spell
from holdoff.drivers import scope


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


class KeptBody:
    """The body of a response, read ahead and still whole for a caller who ends up with it.

    That lets patterns see its text, and frees its connection during the wait. A body that is longer than what was
    read keeps its connection until the next attempt.
    """

    def __init__(self, library: Any, stream: Any) -> None:
        self.start = bytearray()
        self.error: Exception | None = None  # that cut it
        self._library, self._stream = library, stream  # None once it is closed
        self._rest: Any = None

    def read_ahead(self, most: float) -> None:
        chunks = iter(self._stream)
        try:
            for chunk in chunks:
                if self._is_enough(chunk, chunks, most):
                    return
        except self._library.TransportError as error:
            self.error = error
        self.close()

    async def read_ahead_async(self, most: float) -> None:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if self._is_enough(chunk, chunks, most):
                    return
        except self._library.TransportError as error:
            self.error = error
        await self.aclose()

    def _is_enough(self, chunk: bytes, rest: object, most: float) -> bool:
        self.start += chunk
        self._rest = rest if len(self.start) > most else None
        return self._rest is not None

    def __iter__(self) -> Iterator[bytes]:
        yield bytes(self.start)
        if self.error is not None:
            raise self.error
        yield from self._rest or ()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield bytes(self.start)
        if self.error is not None:
            raise self.error
        if self._rest is not None:
            async for chunk in self._rest:
                yield chunk

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    async def aclose(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            await stream.aclose()


class _UnreadBody:
    """Reading it raises what asking for an unread response's `content` does."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __iter__(self) -> Iterator[bytes]:
        raise self._library.ResponseNotRead


def keep_body(library: Any, response: Any) -> KeptBody:
    body: KeptBody = as_stream(library, KeptBody)(library, response.stream)
    response.stream = body
    return body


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
        own, limit = super().get(phase, default), scope.time_limit()
        return (
            own
            if limit is None
            else min(for_a_socket(limit.left(clock.current.now())), math.inf if own is None else own)
        )


class TimedBody:
    """A body that times out when `within` does. httpx times each read, so one that trickles in never would."""

    def __init__(self, library: Any, stream: Any) -> None:
        self._library, self._stream = library, stream

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield self._in_time(chunk)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            yield self._in_time(chunk)

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()

    def _in_time(self, chunk: bytes) -> bytes:
        if (limit := scope.time_limit()) is not None and not limit.left(clock.current.now()):
            raise self._library.ReadTimeout(f"the body did not arrive within {spell(limit.seconds)}")
        return chunk
