"""Counting over a sliding window, in constant memory."""

from collections import deque

_SLICES = 20


class Recent:
    """How many events there were lately, and how many of them were marked. Its owner does the locking."""

    def __init__(self) -> None:
        self.events = self.marked = 0
        self._slices: deque[list[float]] = deque()  # start, events, marked

    def add(self, now: float, window: float, *, marked: bool) -> None:
        self.forget_old(now, window)
        if not self._slices or now - self._slices[-1][0] >= window / _SLICES:
            self._slices.append([now, 0, 0])
        self._slices[-1][1] += 1
        self._slices[-1][2] += marked
        self.events += 1
        self.marked += marked

    def forget_old(self, now: float, window: float) -> None:
        while self._slices and not 0 <= now - self._slices[0][0] < window:  # the future is another clock's
            _, events, marked = self._slices.popleft()
            self.events -= int(events)
            self.marked -= int(marked)
