"""`within` for a response's body, which the client reads after the transport has returned."""

import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

from holdoff.core.values import spell
from holdoff.drivers import within


class BodyTimeouts(dict[str, Any]):
    """The caller's own time-outs. httpcore gets one as the body is read, and `within` caps it if that is in force."""

    def get(self, phase: str, default: Any = None) -> Any:
        own, limit = super().get(phase, default), within.in_force()
        return own if limit is None else min(for_a_socket(limit.left), math.inf if own is None else own)


def for_a_socket(timeout: float) -> float:
    return min(max(timeout, 0.001), 1e9)  # a socket takes neither 0 nor a huge number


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
        if (limit := within.in_force()) is not None and not limit.left:
            raise self._library.ReadTimeout(f"the body did not arrive within {spell(limit.seconds)}")
        return chunk
