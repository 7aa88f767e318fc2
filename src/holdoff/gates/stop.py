"""Ending waits early, for a shutdown."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Protocol

from holdoff import clock, loops

LOOK_EVERY = 0.05  # seconds

Waker = Callable[[], object]


class Flag(Protocol):
    """An event of threading, multiprocessing, asyncio or Trio."""

    def is_set(self) -> bool: ...


class Signal:
    """Wakes one thread. Unlike a `threading.Event`, it is safe to set from a finalizer or a signal handler."""

    def __init__(self) -> None:
        self._unset = threading.Lock()  # a `SimpleQueue`'s timed wait can last for ever if a signal comes as it ends
        self._unset.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is set already
            self._unset.release()

    def wait(self, timeout: float | None = None) -> bool:
        return self._unset.acquire(timeout=-1 if timeout is None else timeout)


class Stop:
    """Ends the waits of any number of threads and tasks. Given `make_error`, `check` raises what that returns."""

    def __init__(self, make_error: Callable[[], BaseException] | None = None) -> None:
        self._is_set, self._make_error = False, make_error
        self._wakers: set[Waker] = set()

    @property
    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for wake in self._wakers.copy():
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()

    def or_else(self, other: "Stop | None") -> "Stop":
        """A stop that is set once either is."""
        stops = self.parts() | (other or self).parts()
        return self if stops == self.parts() else _AnyOf(stops)

    def parts(self) -> "frozenset[Stop]":
        return frozenset([self])

    def check(self) -> None:
        if self._is_set and self._make_error is not None:
            raise self._make_error()

    def sleep(self, seconds: float) -> None:
        clock.current.note_wait(seconds)
        self.wait(clock.current.wait, Signal(), seconds)

    def wait(self, how: Callable[[clock.Event, float], object], signal: Signal, seconds: float) -> None:
        with self.waking(signal.set):
            if not self.is_set:
                how(signal, seconds)

    @contextlib.contextmanager
    def waking(self, wake: Waker) -> Iterator[None]:
        """Have `wake` called, from any thread, if this is set meanwhile."""
        self._wakers.add(wake)
        try:
            yield
        finally:
            self._wakers.discard(wake)


class EventStop(Stop):
    """Follows the event that a caller gave as `stop=`.

    It only looks at it. Waiting for it would take a lock that a signal handler on the same thread needs to set it.
    """

    def __init__(self, event: Flag) -> None:
        super().__init__()
        self._event = event

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    def wait(self, how: Callable[[clock.Event, float], object], signal: Signal, seconds: float) -> None:
        if not self.is_set:
            how(_Either(signal, self._event), seconds)

    @contextlib.contextmanager
    def waking(self, wake: Waker) -> Iterator[None]:
        key = loops.current(), id(self._event)
        watch = _watches.get(key) or _watches.setdefault(key, _Watch(key[0], self._event))
        watch.wakers.add(wake)
        try:
            yield
        finally:
            watch.wakers.discard(wake)
            if not watch.wakers:
                _watches.pop(key).timer.cancel()


class _AnyOf(EventStop):
    def __init__(self, stops: frozenset[Stop]) -> None:
        super().__init__(SimpleNamespace(is_set=lambda: any(stop.is_set for stop in stops)))
        self._stops = stops

    def parts(self) -> frozenset[Stop]:
        return self._stops


class _Either:
    def __init__(self, signal: Signal, event: Flag) -> None:
        self._signal, self._event = signal, event

    def wait(self, timeout: float | None = None) -> bool:
        end = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._signal.wait(max(0.0, min(LOOK_EVERY, end - time.monotonic()))) and not self._event.is_set():
            if time.monotonic() >= end:
                return False
        return True


class _Watch:
    """One timer looks at an event for all the tasks of a loop that wait under it."""

    def __init__(self, loop: Any, event: Flag) -> None:
        self._loop, self._event = loop, event
        self.wakers: set[Waker] = set()
        self.timer: clock.Timer = loop.call_later(LOOK_EVERY, self._look)

    def _look(self) -> None:
        self.timer = self._loop.call_later(LOOK_EVERY, self._look)
        for wake in self.wakers if self._event.is_set() else ():
            wake()


_watches: dict[tuple[Any, int], _Watch] = {}
