"""Where a queue's items wait: for a time, or for a gate to let them through. Neither takes a task."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from holdoff import clock

_NEXT_BATCH_SECONDS = 0.001


class Waiter(Protocol):
    # Which wait it is in, or None. Places are not removed when a wait ends early: they just no longer match.
    wait: int | None


W = TypeVar("W", bound=Waiter)
_waits = itertools.count()


def begin_wait(waiter: Waiter) -> None:
    waiter.wait = next(_waits)


class Timetable(Generic[W]):
    """One heap and one timer."""

    def __init__(self, wake: Callable[[W], None]) -> None:
        self._wake = wake
        self._heap: list[tuple[float, int | None, W]] = []
        self._timer: clock.Timer | None = None
        self._timer_at = math.inf

    def add(self, waiter: W, due: float) -> None:
        heapq.heappush(self._heap, (due, waiter.wait, waiter))
        if due < self._timer_at:
            self._set_timer()

    def prune(self, live: int) -> None:
        """Drop the places that no longer match, once they outnumber the `live` ones."""
        if len(self._heap) > 2 * live + 64:
            self._heap[:] = [place for place in self._heap if place[1] == place[2].wait]
            heapq.heapify(self._heap)

    def clear(self) -> None:
        self._heap.clear()
        self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, math.inf
        if self._heap:
            self._timer_at = self._heap[0][0]
            self._timer = clock.current.call_later(max(0.0, self._timer_at - clock.current.now()), self._ring)

    def _ring(self) -> None:
        now, heap = max(clock.current.now(), self._timer_at), self._heap  # a timer may fire a hair early
        while heap and heap[0][0] <= now:
            _, wait, waiter = heapq.heappop(heap)
            if wait == waiter.wait:
                self._wake(waiter)
        self._set_timer()


class Line(Generic[W]):
    """Those whom one gate has refused.

    One is let out to ask again. While nobody comes back, twice as many follow each time, so a long line costs
    little while the gate is shut and empties quickly once it opens.
    """

    def __init__(
        self,
        wake: Callable[[W], None],
        call_later: Callable[[float, Callable[[], object]], clock.Timer] = clock.call_later,
    ) -> None:
        self._wake, self._call_later = wake, call_later
        self._line: deque[tuple[int | None, W]] = deque()
        self._timer: clock.Timer | None = None
        self._batch = 1

    def add(self, waiter: W, ask_again_in: float) -> None:
        self._line.append((waiter.wait, waiter))
        if self._timer is None or self._batch > 1:
            self._batch = 1
            self._set_timer(ask_again_in)

    def clear(self) -> None:
        self._line.clear()
        self._set_timer(0)

    def _set_timer(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._call_later(seconds, self._let_out) if self._line else None

    def _let_out(self) -> None:
        left = self._batch
        while left and self._line:
            wait, waiter = self._line.popleft()
            if wait == waiter.wait:
                self._wake(waiter)
                left -= 1
        self._batch *= 2
        self._set_timer(_NEXT_BATCH_SECONDS)
