"""A simulation's own time. The process's clock is never touched, so real drivers can run beside it."""

import heapq
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_ACTIONS_PER_TICK = 5000


class Timer:
    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        self._callback = None

    def fire(self) -> None:
        if self._callback is not None:
            self._callback()


class Events:
    """Actions by time. Those due at the same time run in the order in which they were added."""

    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[tuple[float, int, Callable[[Any], object], Any]] = []
        self._order = itertools.count()

    def at(self, when: float, action: Callable[[T], object], subject: T) -> None:
        heapq.heappush(self._heap, (when, next(self._order), action, subject))

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = Timer(callback)
        if seconds < math.inf:
            self.at(self.now + seconds, Timer.fire, timer)
        return timer

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.at(self.now, operator.call, callback)

    def run(self, until: float, tick: Callable[[], object]) -> None:
        heap = self._heap
        while heap and heap[0][0] <= until:
            tick()
            for _ in range(_ACTIONS_PER_TICK):
                if not heap or heap[0][0] > until:
                    break
                self.now, _, action, subject = heapq.heappop(heap)
                action(subject)
