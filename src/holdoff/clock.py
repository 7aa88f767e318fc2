"""The time and the waits of every driver and gate. `holdoff.testing` swaps `current` for a virtual clock.

Waits go through the clock. Time-outs race with real work, so they use the event loop's own timers.
"""

import time
from collections.abc import Callable
from typing import Protocol

from holdoff import loops

_LONGEST_SLEEP = 4e6  # the platform's timers overflow on huge waits


class Timer(Protocol):
    def cancel(self) -> None: ...


class Event(Protocol):
    def wait(self, timeout: float | None = None, /) -> bool: ...


class Clock:
    """Real time."""

    def __init__(self) -> None:
        # On every hot path, so it is the function itself and not a method that calls it.
        self.now: Callable[[], float] = time.monotonic

    def utc(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        while seconds > _LONGEST_SLEEP:
            time.sleep(_LONGEST_SLEEP)
            seconds -= _LONGEST_SLEEP
        time.sleep(seconds)

    def wait(self, event: Event, seconds: float) -> bool:
        """Sleep, unless the event is set first. True if it was."""
        while seconds > _LONGEST_SLEEP:
            if event.wait(_LONGEST_SLEEP):
                return True
            seconds -= _LONGEST_SLEEP
        return event.wait(seconds)

    def wait_for(self, event: Event, at_most: float) -> bool:
        """Wait for another thread's work to set the event. That takes real time under any clock."""
        return Clock.wait(self, event, at_most)

    async def sleep_async(self, seconds: float) -> None:
        await loops.library().sleep(seconds)

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """On the running event loop."""
        timer: Timer = loops.current().call_later(seconds, callback)
        return timer

    def time_out(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """As `call_later`, for the end of a wait for other work. It keeps the event loop's time under any clock."""
        return Clock.call_later(self, seconds, callback)

    def note_wait(self, seconds: float) -> None:
        """A driver has decided to wait this long before a retry. A virtual clock records it."""


current = Clock()


def now() -> float:
    return current.now()


def utc() -> float:
    return current.utc()


def call_later(seconds: float, callback: Callable[[], object]) -> Timer:
    return current.call_later(seconds, callback)
