"""Counting over a sliding window, in constant memory."""

import math
from collections import deque

_SLICES = 20


class Recent:
    """How many events there were lately, and how many of them were marked. Call `forget_old` before reading them."""

    __slots__ = ("_forgotten", "_slice_end", "_slice_start", "_slices", "events", "marked")

    def __init__(self) -> None:
        self.events = self.marked = 0
        # Each slice's start, and the events and marks of all time before it. So adding touches no slice.
        self._slices: deque[tuple[float, int, int]] = deque()
        self._slice_start = self._slice_end = -math.inf  # of the latest
        self._forgotten = 0, 0

    def add(self, now: float, window: float, marked: bool) -> None:
        if not self._slice_start <= now < self._slice_end:
            self.forget_old(now, window)
            self._slices.append((now, self._forgotten[0] + self.events, self._forgotten[1] + self.marked))
            self._slice_start, self._slice_end = now, now + window / _SLICES
        self.events += 1
        if marked:
            self.marked += 1

    def take_back(self, marked: bool) -> None:
        """Undo an `add`, unless its slice has closed since."""
        if self._slices:
            _, events_before, marked_before = self._slices[-1]
            marks = self._forgotten[1] + self.marked - marked_before
            if marks if marked else self._forgotten[0] + self.events - events_before - marks:
                self.events -= 1
                self.marked -= marked

    def forget_old(self, now: float, window: float) -> None:
        slices = self._slices
        while slices and not 0 <= now - slices[0][0] < window:  # the future is another clock's
            slices.popleft()
            events, marked = self._forgotten[0] + self.events, self._forgotten[1] + self.marked
            self._forgotten = slices[0][1:] if slices else (events, marked)
            self.events, self.marked = events - self._forgotten[0], marked - self._forgotten[1]
        if not slices:
            self._slice_end = -math.inf
