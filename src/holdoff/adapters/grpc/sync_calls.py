"""What a sync caller holds: a future or a stream that behaves as grpcio's own, and stands for all attempts."""

import functools
from collections.abc import Callable
from typing import Any, Self

import grpc

from holdoff.adapters.grpc.rpc import CANCELLED_DETAILS
from holdoff.adapters.grpc.sync_worker import StreamWorker, Worker


class Call(grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """The caller's handle on a worker. grpcio keeps only the worker alive, so dropping the handle cancels the call."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __del__(self) -> None:
        if not self.done():
            self.cancel()

    def cancel(self) -> bool:
        return self._worker.stop(CANCELLED_DETAILS, cancelled=True)

    def cancelled(self) -> bool:
        return self._worker.cancelled

    def done(self) -> bool:
        return self._worker.last is not None

    def running(self) -> bool:
        return not self.done()

    def is_active(self) -> bool:
        return not self.done()

    def time_remaining(self) -> Any:
        return self._worker.rpc.time_remaining()

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._worker.value

    def exception(self, timeout: float | None = None) -> Any:
        if self._worker.wait(timeout) is None:
            raise grpc.FutureTimeoutError
        if self.cancelled():
            raise grpc.FutureCancelledError
        return self._worker.error

    def traceback(self, timeout: float | None = None) -> Any:
        return getattr(self.exception(timeout), "__traceback__", None)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        return self._worker.add_callback(callback)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        if not self.add_callback(functools.partial(fn, self)):
            fn(self)

    def initial_metadata(self) -> Any:
        return self._worker.wait().initial_metadata()

    def trailing_metadata(self) -> Any:
        return self._worker.wait().trailing_metadata()

    def code(self) -> Any:
        return self._worker.wait().code()

    def details(self) -> Any:
        return self._worker.wait().details()

    def debug_error_string(self) -> Any:
        return self._worker.wait().debug_error_string()


class StreamCall(Call):
    _worker: StreamWorker

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._worker.read()

    next = __next__

    def initial_metadata(self) -> Any:
        return self._worker.headers()
