"""An aio channel, and its stub methods."""

import asyncio
import contextlib
from typing import Any, Self

import grpc

from holdoff.adapters.grpc.aio_calls import AioCall, AioStreamCall, AioUnaryCall, HeldStreamCall
from holdoff.adapters.grpc.channel import Method, Retries, Wrapper
from holdoff.adapters.grpc.rpc import Rpc


class _Method(Method["Channel"]):
    def _call(self, kind: Any, request: Any, arguments: dict[str, Any]) -> Any:
        channel = self._channel
        if channel._closing:
            raise grpc.aio.UsageError("Channel is closed.")
        if (source := self._retries.policy_for(self._method)) is None:
            return self._inner(request, **arguments)
        rpc = Rpc(source, self._retries.options, self._method, request, arguments, kind is AioStreamCall)
        call = kind(rpc, self._inner)
        channel._calls.add(call)
        call.add_done_callback(channel._calls.discard)
        return HeldStreamCall(call) if kind is AioStreamCall else call


class _UnaryUnary(_Method, grpc.aio.UnaryUnaryMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, **arguments: Any) -> Any:
        return self._call(AioUnaryCall, request, arguments)


class _UnaryStream(_Method, grpc.aio.UnaryStreamMultiCallable):  # type: ignore[type-arg]
    def __call__(self, request: Any, **arguments: Any) -> Any:
        return self._call(AioStreamCall, request, arguments)


class Channel(Wrapper, grpc.aio.Channel):
    _unary_unary, _unary_stream = _UnaryUnary, _UnaryStream

    def __init__(self, channel: grpc.aio.Channel, retries: Retries) -> None:
        super().__init__(channel, retries)
        self._calls: set[AioCall] = set()
        self._closing = False

    def __getattr__(self, name: str) -> Any:
        # Google's generated clients add their interceptors to a channel's private lists.
        return getattr(object.__getattribute__(self, "_inner"), name)

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        state: grpc.ChannelConnectivity = self._inner.get_state(try_to_connect)
        return state

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._inner.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._inner.channel_ready()

    async def close(self, grace: float | None = None) -> None:
        """Calls have `grace` seconds to end, retries included."""
        if grace is not None and grace < 0:
            raise ValueError(f"grace: {grace} is negative")
        self._closing, loop = True, asyncio.get_running_loop()
        began = loop.time()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    for call in list(self._calls) if grace else ():
                        await call.code()
        finally:
            for call in list(self._calls):
                call.cancel()
        await self._inner.close(grace and max(0.0, grace - (loop.time() - began)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
