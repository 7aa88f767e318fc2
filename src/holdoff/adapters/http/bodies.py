"""A response's body: read ahead if it is an error's, and timed by `within`."""

import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from types import SimpleNamespace
from typing import Any

from holdoff import clock
from holdoff.adapters.http.exchange import for_a_socket
from holdoff.core.failure import Failure
from holdoff.core.values import spell
from holdoff.drivers import scope
from holdoff.engine.timeouts import Limit
from holdoff.readers.http import read_response

ERROR_BODY_BYTES = 65_536


class KeptBody:
    """The body of a response, read ahead and still whole for a caller who ends up with it.

    That lets patterns see its text, and frees its connection during the wait. A body that is longer than what was
    read keeps its connection until the next attempt.
    """

    def __init__(self, stream: Any, faults: type[Exception]) -> None:
        self.start = bytearray()
        self.error: Exception | None = None  # that cut it
        self._stream, self._faults = stream, faults  # the stream is None once it is closed
        self._rest: Any = None

    def read_ahead(self, most: float) -> None:
        chunks = iter(self._stream)
        try:
            for chunk in chunks:
                if self._is_enough(chunk, chunks, most):
                    return
        except self._faults as error:
            self.error = error
        self.close()

    async def read_ahead_async(self, most: float) -> None:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if self._is_enough(chunk, chunks, most):
                    return
        except self._faults as error:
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


class TimedSocket:
    """Takes the place of the socket under a response of urllib3, to time each read of the body anew."""

    def __init__(self, raw: Any, patience: float | None) -> None:
        self.patience = patience
        with contextlib.suppress(AttributeError):  # it has no body, or no socket
            file = raw._fp.fp.raw
            self._socket, file._sock = file._sock, self

    def recv_into(self, *args: Any) -> Any:
        check_time(TimeoutError)
        self._socket.settimeout(time_to_read(self.patience))
        return self._socket.recv_into(*args)

    def settimeout(self, seconds: float | None) -> None:
        self.patience = seconds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)


def read_with(start: bytes, status: int, reason: str | None, headers: Any) -> Failure | None:
    """The failure of a response whose body begins with `start`, though its client has yet to read any."""
    return read_response(SimpleNamespace(status=status, reason=reason, headers=headers, _content=start))


def time_to_read(own: float | None) -> float | None:
    """The caller's own time-out for one read, which `within` caps while that is in force."""
    if (limit := scope.time_limit()) is None:
        return own
    return min(for_a_socket(limit.left(clock.current.now())), math.inf if own is None else own)


def check_time(late: type[Exception]) -> None:
    """Raise once `within` has run out. Clients time each read, so a body that trickles in would never time out."""
    if (limit := scope.time_limit()) is not None and not limit.left(clock.current.now()):
        raise late(too_late(limit))


def too_late(limit: Limit) -> str:
    return f"the body did not arrive within {spell(limit.seconds)}"
