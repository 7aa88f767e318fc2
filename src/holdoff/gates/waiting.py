"""A gate's `Wait`, as a blocked thread or a suspended task."""

import math
import queue
from collections.abc import Callable

from holdoff import clock
from holdoff.gates.protocol import SHORTEST_WAIT, Request, Wait


class Signal:
    """Wakes one thread. Unlike a `threading.Event`, it is safe to set from a finalizer or a signal handler."""

    def __init__(self) -> None:
        self._sets: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._sets.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        try:
            self._sets.get(timeout=timeout)
        except queue.Empty:
            return False
        return True


class Stop:
    """Ends the waits of any number of threads, each of which then raises what `make_error` returns."""

    def __init__(self, make_error: Callable[[], BaseException]) -> None:
        self.is_set, self._make_error = False, make_error
        self._sleepers: set[Signal] = set()

    def set(self) -> None:
        self.is_set = True
        for signal in self._sleepers.copy():
            signal.set()

    def check(self) -> None:
        if self.is_set:
            raise self._make_error()

    def sleep(self, seconds: float) -> None:
        clock.current.note_wait(seconds)
        self.wait(clock.current.wait, Signal(), seconds)

    def wait(self, how: Callable[[Signal, float], object], signal: Signal, seconds: float) -> None:
        self._sleepers.add(signal)
        try:
            self.check()
            how(signal, seconds)
            self.check()
        finally:
            self._sleepers.discard(signal)


def block(request: Request, wait: Wait, at_most: float = math.inf, stop: Stop | None = None) -> None:
    """Block the thread until it is time to ask again, or for `at_most` seconds."""
    signal, seconds = Signal(), max(0.0, min(wait.seconds or SHORTEST_WAIT, at_most))
    request.waker = signal.set
    if request.woken:
        return
    how = clock.current.wait if note(request, wait) else clock.current.wait_for
    if stop is None:
        how(signal, seconds)
    else:
        stop.wait(how, signal, seconds)


async def suspend(request: Request, wait: Wait, at_most: float = math.inf) -> None:
    """Suspend the task until it is time to ask again, or for `at_most` seconds."""
    import asyncio

    loop, seconds = asyncio.get_running_loop(), max(0.0, min(wait.seconds or SHORTEST_WAIT, at_most))
    over = loop.create_future()

    def end() -> None:
        if not over.done():
            over.set_result(None)

    request.waker = lambda: loop.call_soon_threadsafe(end)
    if request.woken:
        return
    set_timer = clock.current.call_later if note(request, wait) else clock.current.time_out
    timer = set_timer(seconds, end) if seconds < math.inf else None
    try:
        await over
    finally:
        if timer is not None:
            timer.cancel()


def note(request: Request, wait: Wait) -> bool:
    """Tell the clock of a wait that time alone will end. False for one that depends on real work elsewhere."""
    if wait.seconds == math.inf or wait.pending:
        return False
    if (now := clock.current.now()) >= request.noted_until - 1e-6:  # or else it is the same wait, with a new end
        clock.current.note_wait(wait.seconds)
    request.noted_until = now + wait.seconds
    return True
