"""A hedged attempt on an aio channel. It gives the call that decides, which is then followed as any attempt is."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import grpc

from holdoff.adapters.grpc.rpc import EMPTY_HEADERS_SECONDS, Rpc, Sends
from holdoff.core.failure import Failure
from holdoff.drivers.racing import TaskRace
from holdoff.engine.race import Send


class _Answer(NamedTuple):
    call: Any
    error: Exception | None = None


class _Peeked:
    """A stream whose first message is already being read."""

    def __init__(self, call: Any) -> None:
        self._call, self._messages, self._is_new = call, aiter(call), True
        self.first = asyncio.create_task(self._peek())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self._is_new:
            return await anext(self._messages)
        self._is_new = False
        message, error = await self.first
        if error is not None:
            raise error
        return message

    async def _peek(self) -> tuple[Any, Exception | None]:
        try:
            return await anext(self._messages), None
        except Exception as error:
            return None, error


async def race(rpc: Rpc, invoke: Callable[..., Any]) -> Any:
    sends = Sends(rpc, invoke)

    async def start(number: int) -> _Answer:
        call = sends.send(number)
        try:
            if rpc.streams:
                await _until_taken_up(call := _Peeked(call))
            else:
                await call
        except grpc.RpcError as error:
            return _Answer(call, error)
        except BaseException:
            call.cancel()
            raise
        return _Answer(call)

    def judge(send: Send) -> Failure | None:
        return sends.failure_of(send.error or send.value.error)

    async def discard(answer: _Answer) -> None:
        answer.call.cancel()

    try:
        async with asyncio.timeout(rpc.patience() if rpc.streams else None) as patience:
            answer = await TaskRace(rpc.run, start, judge, discard).decide()
    except TimeoutError:
        if patience.expired():
            raise rpc.stalled() from None
        raise
    return answer.call


async def _until_taken_up(stream: _Peeked) -> None:
    """Wait for the server's headers or first message, or raise the error that comes in their place."""
    await stream.wait_for_connection()
    if not await stream.initial_metadata():
        await asyncio.wait([stream.first], timeout=EMPTY_HEADERS_SECONDS)
        if stream.first.done() and isinstance(error := stream.first.result()[1], grpc.RpcError):
            raise error
