"""A lock for state that signal handlers, finalizers and forked children also touch."""

import functools
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

A = TypeVar("A")
T = TypeVar("T")

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Runs functions one at a time.

    A signal handler or the garbage collector can interrupt the thread that holds the lock, and ask for it again.
    With an ordinary lock that is a deadlock. Here `run` goes ahead, and `run_soon` waits for the interrupted function.

    A `KeyboardInterrupt` never leaves it held. That is why it has no `__enter__`, and uses no `with`: from Python 3.14
    an interrupt can come between a lock's `__enter__` and the block that would release it.
    """

    __slots__ = ("__weakref__", "deferred", "depth", "mutex")
    depth: int  # of calls to `run` in the thread that holds it

    def __init__(self) -> None:
        self._start_afresh()
        _locks.add(self)

    def run(self, function: Callable[[A], T], argument: A) -> T:
        """Call `function(argument)` under the lock. A call with one argument is much quicker than one with `*args`."""
        mutex = self.mutex
        try:
            mutex.acquire()
            depth = self.depth
            try:
                self.depth = depth + 1
                return function(argument)
            finally:
                self.depth = depth
        finally:
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # interrupted while it waited for the lock
                pass
            if self.deferred:
                self._run_deferred()

    def run_soon(self, function: Callable[..., object], *args: Any) -> None:
        """As `run`, but if this thread was interrupted while it held the lock, only once it has let go."""
        self.run(lambda _: function(*args) if self.depth == 1 else self.defer(self.run_soon, function, *args), None)

    def defer(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function once the lock, which the caller holds, is free again."""
        self.deferred.append(functools.partial(function, *args))

    def _run_deferred(self) -> None:
        while not self.depth:  # or else whoever holds the lock does the rest
            try:
                function = self.deferred.popleft()
            except IndexError:
                return
            try:
                function()
            except Exception:  # it may be another thread's, so it must not fail this one's work
                logging.getLogger("holdoff").exception("a deferred call failed")

    def _start_afresh(self) -> None:
        self.mutex, self.depth = threading.RLock(), 0
        self.deferred: deque[Callable[[], object]] = deque()


def after_fork(function: Callable[[], object]) -> None:
    """Call a function in each forked child, which has its parent's locks and counts but none of its other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _free_all() -> None:
    for lock in _locks:
        lock._start_afresh()


after_fork(_free_all)
