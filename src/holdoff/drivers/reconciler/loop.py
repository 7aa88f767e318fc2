"""The loop that keeps a set of keys reconciled: a `RetryQueue` whose handler is `reconcile`."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any

from holdoff import telemetry
from holdoff.core.backoff import Backoff
from holdoff.core.classify import Classify
from holdoff.core.decision import GIVE_UP, Decision
from holdoff.core.policy import Policy
from holdoff.core.state import StateError
from holdoff.drivers.arguments import await_if_needed
from holdoff.drivers.queue.queue import RetryQueue, leave_out_of_gauges
from holdoff.drivers.reconciler.ports import Launcher, Reconciled, changes_of, key_text, only_our_own_cancels
from holdoff.drivers.reconciler.records import state_of

# For the controller's own troubles, such as a store that is down. They are no key's fault, and may outlast any cap.
_CONTROLLER_ERRORS = Policy(
    Classify(transient="*", fatal=StateError), Backoff(initial=0.1, max=30), endless=True, name="reconcile-loop"
)
# While changes are reported, a live attempt is looked at only in case a report was lost.
_RESYNC = 3600.0
ROUTINE_LOOKS = 10  # a second, at most, so that the cost of idle keys does not grow with their number
_FIRST_WAIT, _LONGEST_WAIT = 0.1, 30.0  # before a feed that broke off is started again


class ReconcileLoop:
    """One `Reconciler.run`. `look(key, patience)` reconciles a key, whose live attempt may then rest that long."""

    def __init__(
        self,
        look: Callable[[str, float], Awaitable[Reconciled]],
        store: Any,
        launcher: Launcher,
        workers: int,
        on_end: Callable[[str, Decision], object] | None,
    ) -> None:
        self._look, self._store, self._on_end = look, store, on_end
        self._records, self._attempts = _Feed("store", store), _Feed("launcher", launcher)
        self._queue: RetryQueue[str, None] = RetryQueue(
            _CONTROLLER_ERRORS, self._handle, workers, on_retry=_warn, on_give_up=self._leave_alone
        )
        self._event_loop, self._is_open, self._takes_any_key = asyncio.get_running_loop(), False, False
        self._given: set[str] = set()  # by the caller, since their last look
        self.unfinished: set[str] = set()
        self._revivable: set[str] = set()  # they gave up
        self._changed: set[str] = set()  # in the store, since their last look began
        self._damaged: dict[str, BaseException] = {}  # left alone until their records may have changed

    async def run(self, keys: Iterable[str] | AsyncIterable[str], for_ever: bool = False) -> None:
        """`for_ever` also takes up every key that the store gains."""
        async with self._queue:
            leave_out_of_gauges(self._queue)  # to it, a healthy key between two polls is waiting
            self._is_open, self._takes_any_key = True, for_ever
            feeds = [
                asyncio.create_task(self._records.follow(self._record_changed, self._any_record_changed)),
                asyncio.create_task(self._attempts.follow(self._look_again, self._look_at_all)),
            ]
            try:
                if isinstance(keys, AsyncIterable):
                    async for key in keys:
                        self._give(key_text(key))
                else:
                    for key in keys:
                        self._give(key)
                await (feeds[0] if for_ever else self._queue.join())
            finally:
                self._is_open = False
                for feed in feeds:
                    feed.cancel()
                await asyncio.wait(feeds)
        if self._damaged:
            raise next(iter(self._damaged.values()))

    def wake(self, key: str) -> None:
        """Look at a key at once, if it is unfinished or has been revived. Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # its event loop has closed
            self._event_loop.call_soon_threadsafe(self._woken, key)

    def _woken(self, key: str) -> None:
        if key not in self._damaged:
            self._record_changed(key)

    def _look_again(self, key: str) -> None:
        if self._is_open and key in self.unfinished and key not in self._damaged:
            self._queue.add(key)

    async def _look_at_all(self) -> None:
        for key in list(self.unfinished):
            self._look_again(key)

    def _record_changed(self, key: str) -> None:
        if self._is_open and (key in self.unfinished or self._may_return(key)):
            self._changed.add(key)  # even if it is unfinished: a look that is under way may end it
            self._queue.add(key)

    async def _any_record_changed(self) -> None:
        for key in list(self.unfinished):
            self._record_changed(key)
        listed = await self._store.keys() if self._takes_any_key else ()
        for key in (*listed, *self._revivable):  # one that was deleted is no longer listed
            self._record_changed(key)

    def _may_return(self, key: str) -> bool:
        """Whether this run would take the key up again after its end."""
        return self._takes_any_key or key in self._revivable

    def _give(self, key: str) -> None:
        self._given.add(key)
        self._queue.add(key)

    async def _handle(self, key: str) -> None:
        self._damaged.pop(key, None)
        with only_our_own_cancels():
            if key not in self._given and key not in self.unfinished and not await self._is_new_work(key):
                return
            for keys in (self._given, self._changed, self._revivable):
                keys.discard(key)
            self.unfinished.add(key)
            result = await self._look(key, self._patience())
        if result.requeue_after is not None:
            self._queue.add(key, after=max(result.requeue_after, 1e-3))
            return
        self.unfinished.discard(key)
        if result.decision.action is GIVE_UP:
            self._revivable.add(key)
        if self._on_end is not None:
            try:
                with only_our_own_cancels():
                    await await_if_needed(self._on_end(key, result.decision))
            except Exception as error:
                telemetry.hook_failed(_CONTROLLER_ERRORS.name, error)

    def _patience(self) -> float:
        if not (self._records.is_live and self._attempts.is_live):
            return 0.0
        return max(_RESYNC, 2 * len(self._queue) / ROUTINE_LOOKS) * random.uniform(0.5, 1)

    async def _is_new_work(self, key: str) -> bool:
        """Whether a key that has ended or is new needs a look. It may only have been woken during its last one."""
        if key not in self._changed:
            return False
        self._changed.discard(key)
        if not self._may_return(key):
            return False
        try:
            if (stored := await self._store.load(key)) is None:
                await self._free_name(key)
                return False
        except BaseException:
            self._changed.add(key)  # for the queue's next try
            raise
        decision = state_of(key, stored).decision
        # A key that was aborted before its first look has not had its `on_end`.
        return not decision.final or (decision.action is GIVE_UP and key not in self._revivable)

    async def _free_name(self, key: str) -> None:
        """Clean up after a key that was deleted after its end. Its fence would refuse new work under that name."""
        if (wait := (await self._look(key, 0.0)).requeue_after) is None:
            self._revivable.discard(key)
        else:
            self._changed.add(key)
            self._queue.add(key, after=max(wait, 1e-3))

    def _leave_alone(self, key: str, error: BaseException) -> None:
        self._damaged[key] = error


def _warn(key: str, error: Exception, decision: Decision) -> None:
    telemetry.logger.warning("could not reconcile %r: %s", key, str(decision))


class _Feed:
    """Keeps the optional `changes()` of a store or a launcher going. `is_live` while no change can be missed."""

    def __init__(self, role: str, port: object) -> None:
        self._role, self._changes, self.is_live = role, changes_of(port), False

    async def follow(self, on_key: Callable[[str], None], on_any: Callable[[], Awaitable[None]]) -> None:
        """For ever. `on_any` is called when a change may have been missed: as the feed starts, and as it breaks."""
        wait = _FIRST_WAIT
        while self._changes is not None:
            try:
                with only_our_own_cancels():
                    async with contextlib.aclosing(self._changes()) as changes:
                        async for key in changes:
                            if key is None:
                                self.is_live = True
                                await on_any()
                            else:
                                wait = _FIRST_WAIT
                                on_key(key_text(key))
            except Exception as error:
                telemetry.logger.warning("the %s's changes broke off, so keys are polled: %s", self._role, error)
            if self.is_live:
                self.is_live = False
                with contextlib.suppress(Exception):  # the next start calls it again
                    await on_any()
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
