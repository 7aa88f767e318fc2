"""`attempt_timeout` and `progress_timeout` for async work."""

import asyncio
from math import inf
from typing import Any

from holdoff.core.failure import Failure, FailureError
from holdoff.core.values import spell


class AttemptTimeout(FailureError, TimeoutError):
    """`timeout:attempt` or `timeout:progress`."""


def timed_out(what: str, limit: float | None) -> Failure:
    return Failure(f"timeout:{what}", f"no {'result' if what == 'attempt' else what} within {spell(limit or 0)}")


class Watchdog:
    """Cancels a task whose attempt takes too long, and turns that cancellation into a failure.

    Its one timer is moved only when it would fire too late, so a run of quick attempts costs no timer each.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._attempt_at = self._progress_at = inf
        self._attempt_timeout: float | None = None
        self._progress_timeout: float | None = None
        self._task: asyncio.Task[Any] | None = None  # only while it runs the attempt's own code
        self._cancelling = 0
        self._fired: Failure | None = None

    def start(
        self, attempt_timeout: float | None, progress_timeout: float | None, task: "asyncio.Task[Any] | None" = None
    ) -> None:
        """Set a new attempt's limits. Given a task that nobody has asked to cancel, watch it too."""
        now = self._loop.time()
        self._attempt_timeout, self._progress_timeout = attempt_timeout, progress_timeout
        self._attempt_at = now + attempt_timeout if attempt_timeout else inf
        self._progress_at = now + progress_timeout if progress_timeout else inf
        self._task, self._cancelling = task, 0
        if task is not None and (self._attempt_at < self._timer_at or self._progress_at < self._timer_at):
            self._set_timer()

    def progress(self) -> None:
        self._progress_at = inf

    def watch(self) -> None:
        """Watch the current task."""
        self._task = task = asyncio.current_task()
        self._cancelling = task.cancelling() if task else 0
        if self._attempt_at < self._timer_at or self._progress_at < self._timer_at:
            self._set_timer()

    def release(self, error: BaseException | None = None) -> BaseException | None:
        """Stop watching. Returns `error`, or the time-out if that is what caused it."""
        task, self._task = self._task, None
        if self._fired is None or task is None:
            return error
        failure, self._fired = self._fired, None
        cancelled_by_others_too = task.uncancel() > self._cancelling
        if cancelled_by_others_too or not isinstance(error, asyncio.CancelledError | Exception):
            return error
        timeout = AttemptTimeout(failure)
        timeout.__cause__ = error  # its traceback shows where the attempt was stuck
        return timeout

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, inf

    def _set_timer(self) -> None:
        self.close()
        self._timer_at = min(self._attempt_at, self._progress_at)
        if self._timer_at < inf:
            self._timer = self._loop.call_at(self._timer_at, self._ring)

    def _ring(self) -> None:
        rang_for = self._timer_at
        self.close()
        if self._task is None or self._fired:
            return
        if min(self._attempt_at, self._progress_at) > rang_for:
            self._set_timer()
            return
        late = self._attempt_at <= self._progress_at
        self._fired = (
            timed_out("attempt", self._attempt_timeout) if late else timed_out("progress", self._progress_timeout)
        )
        self._task.cancel()
