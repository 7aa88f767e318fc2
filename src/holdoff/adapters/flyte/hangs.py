"""Tells an enqueue that hangs from one that waits its turn at a slow backend.

The first must not keep a worker. The second must: sending more would only lengthen the backend's queue, until every
enqueue timed out in it.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from holdoff import clock

_PATIENCE = 0.2  # seconds. With 20 workers, that keeps up with 100 enqueues a second.


class Hangs:
    """Calls `on_hang(task)` for an RPC that a much later one has overtaken, or if nothing at all is being answered."""

    def __init__(self, on_hang: Callable[["asyncio.Task[Any]"], None]) -> None:
        self._on_hang = on_hang
        self._sent_at: dict[asyncio.Task[Any], float] = {}  # of those in flight that are not known to hang
        self._heard_at = -math.inf  # when the last answer came
        self._latest_answered = -math.inf  # when the newest RPC that has been answered was sent
        self._is_checking = False

    @contextlib.contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        """Watch the one RPC that the current task makes in the block."""
        task = asyncio.current_task()
        assert task is not None
        self._sent_at[task] = sent_at = clock.current.now()
        if not self._is_checking:
            self._check()
        try:
            yield
        finally:
            self._sent_at.pop(task, None)
            if (now := clock.current.now()) - sent_at < 0.9 * timeout:  # a deadline is no answer, and may come early
                self._heard_at, self._latest_answered = now, max(self._latest_answered, sent_at)

    def _check(self) -> None:
        now = clock.current.now()
        passed = now if now - self._heard_at >= _PATIENCE else self._latest_answered
        for task in [task for task, sent_at in self._sent_at.items() if passed - sent_at >= _PATIENCE]:
            del self._sent_at[task]
            self._on_hang(task)
        self._is_checking = bool(self._sent_at)
        if self._is_checking:
            clock.call_later(_PATIENCE / 4, self._check)
