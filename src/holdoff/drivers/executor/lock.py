"""A lock that many busy threads can share."""

import time
from collections.abc import Callable
from typing import TypeVar

from holdoff.locks import Lock

A = TypeVar("A")
T = TypeVar("T")

_PAUSE_SECONDS, _MOST_PAUSES = 1e-4, 100


class YieldingLock(Lock):
    """A thread that finds it held pauses for the holder to finish, and blocks on it only as a last resort.

    One that blocks is given the lock before it has the GIL, so the running thread soon blocks too. That is a convoy:
    from then on, every use of the lock switches threads.
    """

    def run(self, function: Callable[[A], T], argument: A) -> T:
        pauses = 0
        try:
            while not self.mutex.acquire(False) and pauses < _MOST_PAUSES:
                time.sleep(_PAUSE_SECONDS)
                pauses += 1
        finally:
            try:  # noqa: SIM105
                self.mutex.release()
            except RuntimeError:  # it was never free
                pass
        return Lock.run(self, function, argument)
