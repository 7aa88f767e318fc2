"""A sync call that returns to its caller before it ends: a future or a stream, and the worker that drives it.

Each step starts the next, so only one thread uses the run at a time. A future that succeeds at once takes no
thread. Whatever may wait or run a hook gets one, since grpcio's own thread serves the whole channel.
"""

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

import grpc

from holdoff import telemetry
from holdoff.adapters.grpc.rpc import CANCELLED_DETAILS, EMPTY_HEADERS_SECONDS, Rpc, status_of
from holdoff.adapters.grpc.sync_race import race
from holdoff.core.masking import described
from holdoff.engine.execution import START
from holdoff.gates.stop import Stop


class LocalError(grpc.RpcError, grpc.Call, grpc.Future):  # type: ignore[type-arg]
    """A status that no server sent. Like grpcio's own errors, it is also a finished call."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(code, details)

    def __str__(self) -> str:
        return f"{self.code().name}: {self.details()}"

    def code(self) -> Any:
        return self.args[0]

    def details(self) -> Any:
        return self.args[1]

    def initial_metadata(self) -> Any:
        return ()

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    def exception(self, timeout: float | None = None) -> Exception:
        return self

    def traceback(self, timeout: float | None = None) -> Any:
        return self.__traceback__

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        fn(self)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        return False

    def time_remaining(self) -> Any:
        return None

    def done(self) -> bool:
        return True

    def cancel(self) -> bool:
        return False

    cancelled = running = is_active = cancel
    trailing_metadata = initial_metadata
    debug_error_string = details


class Worker:
    def __init__(self, rpc: Rpc, invoke: Callable[..., Any]) -> None:
        rpc.keep_request()
        self.rpc, self._invoke = rpc, invoke
        self._stop = Stop(lambda: LocalError(grpc.StatusCode.CANCELLED, CANCELLED_DETAILS))
        rpc.end_with(self._stop)
        self._context = contextvars.copy_context()  # the caller's trace
        self.changed = threading.Condition()  # guards all that follows
        self._attempt: Any = None  # the one in flight
        self._judged: Any = None  # the last one that ended
        self._callbacks: list[Callable[[], object]] = []
        self.last: Any = None  # once the call has ended: the call or error that has its status
        self.value: Any = None
        self.error: BaseException | None = None
        self.cancelled = False

    def start(self) -> None:
        self._here(self._begin_first)

    def stop(self, details: str, *, cancelled: bool = False) -> bool:
        """End the call now. False if it had ended."""
        return self._end(error=LocalError(grpc.StatusCode.CANCELLED, details), cancelled=cancelled)

    def wait(self, timeout: float | None = None) -> Any:
        """Wait for the call to end. Returns `last`, or None if the time ran out."""
        with self.changed:
            self.changed.wait_for(lambda: self.last is not None, timeout)
            return self.last

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self.changed:
            if self.last is None:
                self._callbacks.append(callback)
            return self.last is None

    def _begin_first(self) -> None:
        if self.rpc.hedges:  # a race blocks
            return self._in_thread(self._begin)
        if self.rpc.run.step() is START:
            return self._send()
        return self._in_thread(self._begin) if self.rpc.run.decision is None else self._begin()

    def _begin(self) -> None:
        if not self._stop.is_set and not self.rpc.run.begin():
            self._end(value=self.rpc.result(LocalError))
        self._send()

    def _send(self) -> None:
        rpc = self.rpc
        if self._stop.is_set:
            return rpc.close()
        try:
            attempt = race(rpc, self._invoke) if rpc.hedges and rpc.starts_race() else rpc.send(self._invoke)
        except Exception as error:
            return self._in_thread(self._failed, error)
        with self.changed:
            self._attempt = attempt
            self.changed.notify_all()
        if self._stop.is_set:
            attempt.cancel()
        return self._follow(attempt)

    def _follow(self, attempt: Any) -> None:
        attempt.add_done_callback(self._attempt_ended)

    def _attempt_ended(self, attempt: Any) -> None:
        """Go on from an attempt's success or failure. A second call for the same attempt does nothing."""
        with self.changed:
            if self._attempt is not attempt:
                return
            self._attempt, self._judged = None, attempt
            self.changed.notify_all()
        if self._stop.is_set:
            self.rpc.close()
        elif attempt.code() is grpc.StatusCode.OK:
            self._here(self._succeeded, attempt)
        else:
            self._in_thread(self._failed, self.rpc.stalled() if attempt.cancelled() else attempt.exception())

    def _succeeded(self, attempt: Any) -> None:
        self.rpc.run.returned(attempt.result())
        self._begin()

    def _failed(self, error: Exception) -> None:
        if not self._stop.is_set:
            self.rpc.raised(error)
        self._begin()

    def _end(self, value: Any = None, error: BaseException | None = None, cancelled: bool = False) -> bool:
        with self.changed:
            if self.last is not None:
                return False
            self.value, self.error, self.cancelled = value, error, cancelled
            if error is None and self._judged is not None:
                self.last = self._judged
            elif status_of(error):
                self.last = error
            else:
                self.last = LocalError(grpc.StatusCode.UNKNOWN, "" if error is None else described(error))
            self._stop.set()
            attempt, callbacks, self._callbacks = self._attempt, self._callbacks, []
            self.changed.notify_all()
        if attempt is not None:
            attempt.cancel()
        for callback in callbacks:
            try:
                callback()
            except Exception as failure:
                telemetry.hook_failed(self.rpc.run.policy.name, failure)
        return True

    def _here(self, step: Callable[..., None], *args: Any) -> None:
        try:
            step(*args)
        except BaseException as error:
            self.rpc.close()
            self._end(error=error)
            if isinstance(error, KeyboardInterrupt):
                raise

    def _in_thread(self, step: Callable[..., None], *args: Any) -> None:
        target = self._context.copy().run
        thread = threading.Thread(target=target, args=(self._here, step, *args), name="holdoff-grpc", daemon=True)
        self._here(thread.start)  # a process that is out of threads fails the call, rather than leave it hanging


class StreamWorker(Worker):
    """Reads ahead to the first message. The caller reads the rest for itself."""

    _source: Any = None  # the attempt that gave that message
    _unread: tuple[Any, ...] = ()

    def read(self) -> Any:
        with self.changed:
            self.changed.wait_for(lambda: self._source is not None or self.last is not None)
            unread, self._unread = self._unread, ()
        if self._source is not None and not self.cancelled:
            try:
                return unread[0] if unread else next(self._source)
            except (StopIteration, grpc.RpcError):
                self._attempt_ended(self._source)
        self.wait()
        raise StopIteration if self.error is None else self.error

    def headers(self) -> Any:
        """The headers of the attempt that the server has taken up."""
        with self.changed:
            self.changed.wait_for(lambda: self.rpc.headers is not None or self.last is not None)
        if self.rpc.headers is not None:
            return self.rpc.headers
        return (self.last if self._source is None else self._source).initial_metadata()

    def _follow(self, attempt: Any) -> None:
        self._in_thread(self._read_first, attempt)
        self._in_thread(self._wait_for_headers, attempt)

    def _wait_for_headers(self, attempt: Any) -> None:
        headers = attempt.initial_metadata() or ()
        with self.changed:
            patience = 0 if headers else EMPTY_HEADERS_SECONDS
            self.changed.wait_for(lambda: self.rpc.has_message or self._attempt is not attempt, patience)
            if self._attempt is attempt:
                self.rpc.headers = headers
                self.changed.notify_all()

    def _read_first(self, attempt: Any) -> None:
        alarm = None
        if (patience := self.rpc.patience()) is not None:
            alarm = threading.Timer(min(patience, threading.TIMEOUT_MAX), attempt.cancel)
            alarm.start()
        try:
            first = next(attempt)
        except (StopIteration, grpc.RpcError):
            return self._attempt_ended(attempt)
        finally:
            if alarm:
                alarm.cancel()
        self.rpc.run.made_progress()
        with self.changed:
            self.rpc.has_message, self._source, self._unread = True, attempt, (first,)
            self.changed.notify_all()
        return super()._follow(attempt)


class SyncCall(grpc.Call, grpc.Future):  # type: ignore[type-arg]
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


class SyncStreamCall(SyncCall):
    _worker: StreamWorker

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._worker.read()

    next = __next__

    def initial_metadata(self) -> Any:
        return self._worker.headers()
