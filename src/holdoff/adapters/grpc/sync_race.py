"""A hedged attempt on a sync channel. It gives the call that decides, which is then followed as any attempt is.

The sends are grpcio's futures and streams. They report to the one thread that runs the race.
"""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable
from math import inf
from typing import Any

import grpc

from holdoff import clock
from holdoff.adapters.grpc.rpc import EMPTY_HEADERS_SECONDS, Rpc, Sends
from holdoff.engine.race import Race, Send
from holdoff.gates.stop import Signal

_Report = Callable[[BaseException | None], None]  # of a send's error, or None for its answer


class _Peeked:
    """A stream whose first message is already being read. It reports when the server takes it up, or fails it."""

    def __init__(self, call: Any, report: _Report) -> None:
        self._call, self._report = call, report
        self._is_read, self._first = threading.Event(), list[tuple[Any, Exception | None]]()
        for wait in (self._read_first, self._wait_for_headers):  # grpcio has no callback for either
            run = contextvars.copy_context().run
            threading.Thread(target=run, args=(wait,), name="holdoff-grpc", daemon=True).start()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def __next__(self) -> Any:
        self._is_read.wait()
        if not self._first:
            return next(self._call)
        message, error = self._first.pop()
        if error is not None:
            raise error
        return message

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._call.add_done_callback(lambda _: callback(self))

    def _read_first(self) -> None:
        message = error = None
        try:
            message = next(self._call)
        except Exception as raised:
            error = raised
        self._first.append((message, error))
        self._is_read.set()
        self._report(None if isinstance(error, StopIteration) else error)

    def _wait_for_headers(self) -> None:
        with contextlib.suppress(Exception):  # the reader reports it
            if self._call.initial_metadata() or not self._is_read.wait(EMPTY_HEADERS_SECONDS):
                self._report(None)


class _Racer:
    def __init__(self, rpc: Rpc, invoke: Callable[..., Any]) -> None:
        self._rpc, self._sends = rpc, Sends(rpc, invoke)
        self._race = Race(rpc.run, clock.current.now())
        self._reports = collections.deque[tuple[Send, BaseException | None]]()
        self._signal = Signal()

    def run(self) -> Any:
        race, kept = self._race, None
        try:
            self._start(race.sends[0])
            while race.decided is None:
                self._step()
            kept = race.decided
        finally:
            race.close()
            for send in race.sends:
                if send is not kept and send.value is not None:
                    send.value.cancel()
        if kept.error is not None:
            raise kept.error
        return kept.value

    def _step(self) -> None:
        race, rpc = self._race, self._rpc
        if self._reports:
            send, error = self._reports.popleft()
            if send.failure is None:  # a stream may report twice
                failure, now = self._sends.failure_of(error), clock.current.now()
                race.succeeded(send, now) if failure is None else race.failed(send, failure, now)
        elif (now := clock.current.now()) >= race.due - 1e-6:
            if copy := race.launch(now):
                self._start(copy)
        elif (patience := rpc.patience() if rpc.streams else None) == 0:
            raise rpc.stalled()
        else:
            stop = rpc.run.options.stop
            assert stop is not None
            stop.wait(clock.current.wait_for, self._signal, min(race.due - now, patience or inf))
            stop.check()

    def _start(self, send: Send) -> None:
        def report(error: BaseException | None) -> None:
            self._reports.append((send, error))
            self._signal.set()

        try:
            send.value = self._sends.send(send.number)
        except Exception as error:
            send.error = error
            return report(error)
        if self._rpc.streams:
            send.value = _Peeked(send.value, report)
        else:
            send.value.add_done_callback(lambda call: report(_error_of(call)))
        return None


def race(rpc: Rpc, invoke: Callable[..., Any]) -> Any:
    """Blocks until one send has decided. The others are cancelled."""
    return _Racer(rpc, invoke).run()


def _error_of(future: Any) -> BaseException | None:
    try:
        return future.exception()  # type: ignore[no-any-return]
    except grpc.FutureCancelledError as error:
        return error
