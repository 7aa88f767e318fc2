"""What an aio caller holds: a call that behaves as grpcio's own, and stands for all attempts."""

import asyncio
import contextlib
from collections.abc import Callable, Generator
from typing import Any, Self

import grpc

from holdoff import telemetry
from holdoff.adapters.grpc.aio_race import race
from holdoff.adapters.grpc.rpc import CANCELLED_DETAILS, EMPTY_HEADERS_SECONDS, Rpc
from holdoff.core.masking import described


def _local_error(code: grpc.StatusCode, details: str) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details, details)


class AioCall(grpc.aio.Call):
    """A call over all of its attempts. One task drives it, so that it goes on whether or not it is awaited."""

    _channel = None  # to close any channel, older grpcio searches all tasks for calls, and fails on one without this
    _attempt: Any = None  # the latest
    _value: Any = None
    _error: Exception | None = None
    _cancelled = _has_ended = False
    _ended: asyncio.Event | None = None  # made for the first who waits

    def __init__(self, rpc: Rpc, invoke: Callable[..., Any]) -> None:
        rpc.keep_request()
        self._rpc, self._invoke = rpc, invoke
        self._callbacks: list[Callable[[], object]] = []
        self._task = asyncio.get_event_loop().create_task(self._drive())
        self._task.add_done_callback(lambda task: self._finish(task.cancelled()))

    async def _drive(self) -> None:
        rpc = self._rpc
        try:
            while await rpc.run.begin_async():
                try:
                    is_race = rpc.hedges and rpc.starts_race()
                    self._attempt = await race(rpc, self._invoke) if is_race else rpc.send(self._invoke)
                    value = await self._follow(self._attempt)
                except Exception as error:
                    rpc.raised(error)
                else:
                    rpc.run.returned(value)
            self._value = rpc.result(_local_error)
        except Exception as error:
            self._error = error  # kept out of the task, which would complain if nobody asked for it

    async def _follow(self, attempt: Any) -> Any:
        """The attempt's response, or its error."""
        raise NotImplementedError

    def _finish(self, cancelled: bool) -> None:
        self._cancelled |= cancelled
        self._has_ended = True
        if self._attempt is not None and self._value is None:
            self._attempt.cancel()
        self._rpc.close()
        if self._ended is not None:
            self._ended.set()
        for callback in self._callbacks:
            try:
                callback()
            except Exception as error:
                telemetry.hook_failed(self._rpc.run.policy.name, error)
        self._callbacks.clear()

    async def _wait(self) -> None:
        if not self._has_ended:
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()

    def cancel(self) -> bool:
        if self.done():
            return False
        self._cancelled = True
        self._task.cancel()
        return True

    def cancelled(self) -> bool:
        return self._cancelled

    def done(self) -> bool:
        return self._cancelled or self._has_ended or self._task.done()

    def time_remaining(self) -> float | None:
        return self._rpc.time_remaining()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        if self._has_ended:
            callback(self)
        else:
            self._callbacks.append(lambda: callback(self))

    async def initial_metadata(self) -> Any:
        return await self._status("initial_metadata")

    async def trailing_metadata(self) -> Any:
        return await self._status("trailing_metadata")

    async def code(self) -> Any:
        return await self._status("code")

    async def details(self) -> Any:
        return await self._status("details")

    async def debug_error_string(self) -> Any:
        return await self._status("debug_error_string")

    async def wait_for_connection(self) -> None:
        await self._result()

    async def _status(self, part: str) -> Any:
        await self._wait()
        error = _local_error(grpc.StatusCode.CANCELLED, CANCELLED_DETAILS) if self._cancelled else self._error
        if error is None and self._attempt is not None:
            return await getattr(self._attempt, part)()
        if not isinstance(error, grpc.aio.AioRpcError):
            error = _local_error(grpc.StatusCode.UNKNOWN, "" if error is None else described(error))
        return getattr(error, part)()

    async def _result(self) -> Any:
        try:
            await self._wait()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._cancelled:
            raise asyncio.CancelledError
        if self._error is not None:
            raise self._error
        return self._value


class AioUnaryCall(AioCall, grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _follow(self, attempt: Any) -> Any:
        return await attempt


class AioStreamCall(AioCall, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    """Reads ahead to the first message. The caller reads the rest for itself."""

    def __init__(self, rpc: Rpc, invoke: Callable[..., Any]) -> None:
        self._messages: Any = None  # of the attempt that gave that message
        self._unread: tuple[Any, ...] = ()
        self._readable, self._answered = asyncio.Event(), asyncio.Event()
        super().__init__(rpc, invoke)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (message := await self.read()) is grpc.aio.EOF:
            raise StopAsyncIteration
        return message

    async def read(self) -> Any:
        try:
            await self._readable.wait()
            if self._messages is not None and not self._cancelled:
                unread, self._unread = self._unread, ()
                with contextlib.suppress(StopAsyncIteration, grpc.RpcError):  # the task reports how it ended
                    return unread[0] if unread else await anext(self._messages)
        except asyncio.CancelledError:
            self.cancel()
            raise
        await self._result()
        return grpc.aio.EOF

    async def initial_metadata(self) -> Any:
        """The headers of the attempt that the server has taken up."""
        await self._answered.wait()
        return await super().initial_metadata() if self._rpc.headers is None else self._rpc.headers

    async def wait_for_connection(self) -> None:
        await self.initial_metadata()
        if self.done():
            await self._result()

    async def _follow(self, attempt: Any) -> None:
        try:
            async with asyncio.timeout(self._rpc.patience()) as patience:
                await self._read_first(attempt)
        except Exception:
            attempt.cancel()
            if patience.expired():
                raise self._rpc.stalled() from None
            raise
        if (code := await attempt.code()) is not grpc.StatusCode.OK:
            if attempt.cancelled():
                raise asyncio.CancelledError
            raise grpc.aio.AioRpcError(
                code,
                await attempt.initial_metadata(),
                await attempt.trailing_metadata(),
                await attempt.details(),
                await attempt.debug_error_string(),
            )

    async def _read_first(self, attempt: Any) -> None:
        try:
            await attempt.wait_for_connection()  # raises if it could not be sent, when no headers would ever come
        except grpc.RpcError:
            await anext(aiter(attempt), None)  # an interceptor learns of the error, and ends its span, only by a read
            raise
        headers, messages = await attempt.initial_metadata(), aiter(attempt)
        if headers:
            self._note_headers(headers)
        noting = asyncio.get_running_loop().call_later(EMPTY_HEADERS_SECONDS, self._note_headers, headers)
        try:
            self._unread = (await anext(messages),)
            self._messages, self._rpc.has_message = messages, True
            self._rpc.run.made_progress()
            self._note_headers(headers)
            self._readable.set()
        except StopAsyncIteration:
            pass
        finally:
            noting.cancel()

    def _note_headers(self, headers: Any) -> None:
        self._rpc.headers = headers
        self._answered.set()

    def _finish(self, cancelled: bool) -> None:
        super()._finish(cancelled)
        self._readable.set()
        self._answered.set()


class HeldStreamCall(AioStreamCall):
    """The same call, as an object that only the caller holds. Dropping it cancels the call, and frees its slot."""

    def __init__(self, call: AioStreamCall) -> None:
        self.__dict__ = call.__dict__

    def __del__(self) -> None:
        if not self.done():
            with contextlib.suppress(RuntimeError):  # its loop has closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
