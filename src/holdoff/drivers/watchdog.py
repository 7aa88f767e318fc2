"""`attempt_timeout` and `progress_timeout` for async work."""

import asyncio
from math import inf
from typing import Any

from holdoff import loops
from holdoff.core.policy import Policy
from holdoff.engine.timeouts import AttemptTimeout as AttemptTimeout  # stored pickles look for it here
from holdoff.engine.timeouts import Timeout, next_timeout


class Watchdog:
    """Cancels a task whose attempt takes too long, and turns that cancellation into a failure.

    Its one timer is moved only when it would fire too late, so a run of quick attempts costs no timer each.
    """

    def __init__(self, policy: Policy) -> None:
        self._loop = loops.current()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._started_at = inf
        self._policy = policy
        self._first = self._timeout = next_timeout(policy, progressed=False)
        self.task: asyncio.Task[Any] | None = None  # only while it runs the attempt's own code
        self._cancelling = 0
        self._fired: Timeout | None = None

    def start(self, policy: Policy) -> None:
        """Time a new attempt."""
        if policy is not self._policy:
            self._policy, self._first = policy, next_timeout(policy, progressed=False)
        self._started_at, self._timeout = self._loop.time(), self._first

    def progress(self) -> None:
        if self._timeout.name == "progress":
            self._timeout = next_timeout(self._policy, progressed=True)

    def watch(self) -> None:
        """Watch the current task."""
        self.task = task = asyncio.current_task()
        self._cancelling = task.cancelling() if task else 0
        self._look_in_time()

    def release(self, error: BaseException | None = None) -> BaseException | None:
        """Stop watching. Returns `error`, or the time-out if that is what caused it."""
        task, self.task = self.task, None
        if self._fired is None or task is None:
            return error
        timeout, self._fired = self._fired, None
        cancelled_by_others_too = task.uncancel() > self._cancelling
        if cancelled_by_others_too or not isinstance(error, asyncio.CancelledError | Exception):
            return error
        return timeout.error(error)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, inf

    def _look_in_time(self) -> None:
        if self._started_at + self._timeout.seconds < self._timer_at:
            self._set_timer()

    def _set_timer(self) -> None:
        self.close()
        self._timer_at = self._started_at + self._timeout.seconds
        if self._timer_at < inf:
            self._timer = self._loop.call_at(self._timer_at, self._ring)

    def _ring(self) -> None:
        rang_for = self._timer_at
        self.close()
        if self.task is None or self._fired:
            return
        if self._started_at + self._timeout.seconds > rang_for:
            self._set_timer()
        else:
            self._fired = self._timeout
            self.task.cancel()
