"""The loop that keeps a set of keys reconciled: a `RetryQueue` whose handler is `reconcile`."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator

from holdoff import telemetry
from holdoff.core.backoff import Backoff
from holdoff.core.classify import Classify
from holdoff.core.decision import Decision
from holdoff.core.policy import Policy
from holdoff.core.state import StateError
from holdoff.drivers.arguments import settle
from holdoff.drivers.queue.queue import RetryQueue
from holdoff.drivers.reconciler.ports import Reconciled, key_text

# For the controller's own troubles, such as a store that is down. They are no key's fault, and may outlast any cap.
_CONTROLLER_ERRORS = Policy(
    Classify(transient="*", fatal=StateError), Backoff(initial=0.1, max=30), endless=True, name="reconcile-loop"
)


class Loop:
    """One `Reconciler.run`."""

    def __init__(
        self,
        reconcile: Callable[[str], Awaitable[Reconciled]],
        workers: int,
        on_end: Callable[[str, Decision], object] | None,
    ) -> None:
        self._reconcile, self._on_end = reconcile, on_end
        self._queue: RetryQueue[str, None] = RetryQueue(
            _CONTROLLER_ERRORS, self._handle, workers, on_retry=_warn, on_give_up=self._leave_alone
        )
        self._event_loop, self._is_open = asyncio.get_running_loop(), False
        self._given: set[str] = set()  # by the caller, since their last look
        self.unfinished: set[str] = set()
        self._damaged: set[str] = set()  # which no wake disturbs
        self._damage: BaseException | None = None  # the first

    async def run(self, keys: Iterable[str] | AsyncIterable[str]) -> None:
        async with self._queue:
            try:
                self._is_open = True
                if isinstance(keys, AsyncIterable):
                    async for key in keys:
                        self._give(key_text(key))
                else:
                    for key in keys:
                        self._give(key)
                await self._queue.join()
            finally:
                self._is_open = False
        if self._damage is not None:
            raise self._damage

    def wake(self, key: str) -> None:
        """Look at an unfinished key at once. Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # its event loop has closed
            self._event_loop.call_soon_threadsafe(self._look_again, key)

    def _look_again(self, key: str) -> None:
        if self._is_open and key in self.unfinished and key not in self._damaged:
            self._queue.add(key)

    def _give(self, key: str) -> None:
        self._given.add(key)
        self._queue.add(key)

    async def _handle(self, key: str) -> None:
        if key not in self._given and key not in self.unfinished:
            return  # it was woken during the look that ended it
        self._given.discard(key)
        self._damaged.discard(key)
        self.unfinished.add(key)
        with only_our_own_cancels():
            result = await self._reconcile(key)
        if result.requeue_after is not None:
            self._queue.add(key, after=max(result.requeue_after, 1e-3))
            return
        self.unfinished.discard(key)
        if self._on_end is not None:
            try:
                with only_our_own_cancels():
                    await settle(self._on_end(key, result.decision))
            except Exception as error:
                telemetry.hook_failed(_CONTROLLER_ERRORS.name, error)

    def _leave_alone(self, key: str, error: BaseException) -> None:
        self._damaged.add(key)
        self._damage = self._damage or error


@contextlib.contextmanager
def only_our_own_cancels() -> Iterator[None]:
    """Make an ordinary error of a `CancelledError` that a backend let out, since the queue would drop the key."""
    try:
        yield
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("something that it awaited was cancelled") from error


def _warn(key: str, error: Exception, decision: Decision) -> None:
    telemetry.logger.warning("could not reconcile %r: %s", key, str(decision))
