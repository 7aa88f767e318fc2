"""Sync server streams under an interceptor that returns a plain iterator, as OpenTelemetry's does.

An iterator has no status, and cannot be cancelled while it waits. So the channel under the interceptors is tapped for
grpcio's own call, and the two are joined again: messages come from the iterator, and the rest from the call.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any

import grpc

from holdoff.adapters.grpc.rpc import CANCELLED_DETAILS, status_of
from holdoff.adapters.grpc.sync_calls import LocalError

_joining: "contextvars.ContextVar[_JoinedCall]" = contextvars.ContextVar("holdoff_grpc_call")
_INNER = "_channel"  # where the intercepting channels of grpcio and OpenTelemetry keep the next one


def tap(channel: grpc.Channel) -> None:
    outer = None
    while isinstance(inner := getattr(channel, _INNER, None), grpc.Channel):
        outer, channel = channel, inner
    if outer is not None:
        setattr(outer, _INNER, _Tap(channel))


def open_stream(invoke: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What `invoke` returns, as a call."""
    return _JoinedCall().open(lambda: invoke(*args, **kwargs))


class _Tap:
    def __init__(self, channel: grpc.Channel) -> None:
        self._tapped = channel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tapped, name)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Any:
        invoke = self._tapped.unary_stream(*args, **kwargs)

        def invoke_and_tell(*args: Any, **kwargs: Any) -> Any:
            call = invoke(*args, **kwargs)
            if (joined := _joining.get(None)) is not None:
                joined.follow(call)
            return call

        return invoke_and_tell


class _JoinedCall:
    """As much of a call as a worker uses. With no call from the tap, a cancel takes effect at the next message."""

    def __init__(self) -> None:
        # The iterator always runs in this, since it may hold a span open from one message and thread to the next.
        self._context = contextvars.copy_context()
        self._reading = threading.Lock()  # guards the context, the iterator and `_unread`
        self._iterator: Any = None
        self._unread: collections.deque[Any] = collections.deque()
        self._call: Any = None
        self._begun = threading.Event()  # there is a call, or no reason to wait for one
        self._ending = threading.RLock()  # guards all that follows
        self._has_ended = self._cancelled = False
        self._error: Exception | None = None
        self._callbacks: list[Callable[[Any], object]] = []

    def open(self, invoke: Callable[[], Any]) -> Any:
        self._context.run(_joining.set, self)
        opened = self._context.run(invoke)
        if hasattr(opened, "add_done_callback"):
            self._context = contextvars.Context()  # the old one refers to this, and so would keep the call alive
            return opened
        self._iterator = iter(opened)
        if self._call is not None:
            self.follow(self._call)
        return self

    def follow(self, call: Any) -> None:
        self._call = call
        self._begun.set()
        if self._cancelled:
            call.cancel()
        elif self._iterator is not None and hasattr(call, "add_done_callback"):
            call.add_done_callback(self._call_ended)

    def __next__(self) -> Any:
        with self._reading:
            if not (self._unread or self._has_ended):
                self._read()
            unread = [self._unread.popleft()] if self._unread and not self._cancelled else []
        self._wind_up()
        if not unread:
            raise StopIteration if self._error is None else self._error
        return unread[0]

    def cancel(self) -> bool:
        if not self._end(LocalError(grpc.StatusCode.CANCELLED, CANCELLED_DETAILS), cancelled=True):
            return False
        self._wind_up()
        return True

    def cancelled(self) -> bool:
        return self._cancelled

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        with self._ending:
            self._callbacks.append(callback)
        self._wind_up()

    def initial_metadata(self) -> Any:
        self._begun.wait()
        return () if self._call is None else self._call.initial_metadata()

    # A worker asks for these only once the call has ended.

    def result(self) -> None:
        return None

    def exception(self) -> Exception | None:
        return self._error

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.OK if self._error is None else status_of(self._error) or grpc.StatusCode.UNKNOWN

    def details(self) -> Any:
        return "" if self._call is None else self._call.details()

    def debug_error_string(self) -> Any:
        return "" if self._call is None else self._call.debug_error_string()

    def trailing_metadata(self) -> Any:
        return () if self._call is None else self._call.trailing_metadata()

    def _call_ended(self, call: Any) -> None:
        """Read the rest of the iterator in a new thread.

        The caller may not be reading, and grpcio's own thread must not run an interceptor.
        """
        if not self._has_ended:
            threading.Thread(target=self._read_the_rest, args=(call,), name="holdoff-grpc", daemon=True).start()

    def _read_the_rest(self, call: Any) -> None:
        with self._reading:
            while self._call is call and not self._has_ended:  # an interceptor may go on to another call
                self._read()
        self._wind_up()

    def _read(self) -> None:
        try:
            self._unread.append(self._context.run(next, self._iterator))
        except StopIteration:
            self._end(None)
        except Exception as error:
            self._end(error)
        self._begun.set()

    def _end(self, error: Exception | None, cancelled: bool = False) -> bool:
        with self._ending:
            if self._has_ended:
                return False
            self._error, self._cancelled, self._has_ended = error, cancelled, True
        self._begun.set()
        if self._call is not None:
            self._call.cancel()
        return True

    def _wind_up(self) -> None:
        """Once it has ended, close the iterator and run the callbacks. A reader that is still inside closes it."""
        if not self._has_ended:
            return
        if self._reading.acquire(blocking=False):
            with contextlib.suppress(Exception):
                self._context.run(self._iterator.close)
            self._reading.release()
        with self._ending:
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback(self)
