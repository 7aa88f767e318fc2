"""A gate's `Wait`, as a blocked thread or a suspended task."""

import math
from collections.abc import Callable

from holdoff import clock, loops
from holdoff.gates.protocol import SHORTEST_WAIT, Request, Wait
from holdoff.gates.stop import Signal, Stop

SetTimer = Callable[[float, Callable[[], object]], clock.Timer]


class Pause:
    """One wait of a task, which any thread can end."""

    def __init__(self) -> None:
        self._loop = loops.current()
        self._over = self._loop.create_future()

    def wake(self) -> None:
        self._loop.call_soon_threadsafe(self._end)

    async def last(self, seconds: float, set_timer: SetTimer, stop: Stop | None) -> None:
        timer = set_timer(seconds, self._end) if seconds < math.inf else None
        try:
            if stop is None:
                return await self._over  # type: ignore[no-any-return]
            with stop.waking(self.wake):
                if not stop.is_set:
                    await self._over
        finally:
            if timer is not None:
                timer.cancel()

    def _end(self) -> None:
        if not self._over.done():
            self._over.set_result(None)


def block(request: Request, wait: Wait, at_most: float = math.inf, stop: Stop | None = None) -> None:
    """Block the thread until it is time to ask again, or for `at_most` seconds."""
    signal = Signal()
    request.waker = signal.set
    if request.woken:
        return
    how = clock.current.wait if note(request, wait) else clock.current.wait_for
    if stop is None:
        how(signal, _seconds(wait, at_most))
    else:
        stop.wait(how, signal, _seconds(wait, at_most))


async def suspend(request: Request, wait: Wait, at_most: float = math.inf, stop: Stop | None = None) -> None:
    """Suspend the task until it is time to ask again, or for `at_most` seconds."""
    pause = Pause()
    request.waker = pause.wake
    if not request.woken:
        set_timer = clock.current.call_later if note(request, wait) else clock.current.time_out
        await pause.last(_seconds(wait, at_most), set_timer, stop)


async def sleep_unless(stop: Stop, seconds: float) -> None:
    clock.current.note_wait(seconds)
    await Pause().last(seconds, clock.current.call_later, stop)


def note(request: Request, wait: Wait) -> bool:
    """Tell the clock of a wait that time alone will end. False for one that depends on real work elsewhere."""
    if wait.seconds == math.inf or wait.pending:
        return False
    if (now := clock.current.now()) >= request.noted_until - 1e-6:  # or else it is the same wait, with a new end
        clock.current.note_wait(wait.seconds)
    request.noted_until = now + wait.seconds
    return True


def _seconds(wait: Wait, at_most: float) -> float:
    return max(0.0, min(wait.seconds or SHORTEST_WAIT, at_most))
