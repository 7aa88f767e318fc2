"""`attempt_timeout` and `progress_timeout` on Trio, which cancels a scope and not a task."""

from typing import Any

import trio

from holdoff.drivers.watchdog import Watchdog


class TrioWatchdog(Watchdog):
    task: Any  # the scope

    def watch(self) -> None:
        self.task = trio.CancelScope().__enter__()
        self._look_in_time()

    def release(self, error: BaseException | None = None) -> BaseException | None:
        scope, self.task, timeout, self._fired = self.task, None, self._fired, None
        if scope is None:
            return error
        try:
            is_ours = scope.__exit__(error and type(error), error, error and error.__traceback__)
        except RuntimeError as fault:
            fault.add_note("holdoff: on Trio, work under a time-out must leave no nursery or cancel scope open")
            raise
        except BaseExceptionGroup as others:  # what a nursery raised besides our cancel
            error, is_ours = others, False
        return timeout.error(error) if timeout and (is_ours or isinstance(error, Exception)) else error
