"""A `RetryQueue` worker: it takes ready entries one at a time, and runs one attempt of each."""

import asyncio
import inspect
import itertools
from random import random
from typing import TYPE_CHECKING, Any

import attrs
from opentelemetry import context as tracing

from holdoff import clock, telemetry
from holdoff.core import outcome
from holdoff.core.decision import DONE, GIVE_UP, RETRY
from holdoff.core.events import Progress
from holdoff.core.failure import for_storage
from holdoff.core.policy import Policy
from holdoff.core.state import State
from holdoff.drivers.arguments import settle
from holdoff.drivers.attempts import Attempt
from holdoff.drivers.entry import Entry
from holdoff.drivers.passage import Passage
from holdoff.drivers.run import FRESH
from holdoff.drivers.watchdog import Watchdog
from holdoff.gates.budget import ASK_AGAIN_SECONDS
from holdoff.readers.exceptions import read_for

if TYPE_CHECKING:
    from holdoff.drivers.queue import RetryQueue

_NOT_CALLED: Any = object()
_YIELD_EVERY = 256  # items, for a handler that never suspends
_STOPS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)


class Worker:
    """Lives while entries are ready. Cancelling an item cancels its worker, and the queue starts another."""

    def __init__(self, queue: "RetryQueue[Any, Any]") -> None:
        self._queue, self._watchdog = queue, Watchdog()
        self._adopt(queue._source.current)
        self._state = FRESH  # of the entry in hand
        self.running = False  # the handler has been called and has not returned
        self.cancelled = False
        self._marks = 0  # `outcome.marks` when the attempt began
        self.task = queue._loop.create_task(self._work(), context=queue._context.copy())

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            self.task.cancel()

    def attempt(self, entry: Entry) -> Attempt:
        number = self._state.attempt

        def progress() -> None:
            if entry.worker is self and self.running and self._state.attempt == number and not self._state.progress:
                self._state, _ = self._policy.step(self._state, Progress(number), clock.current.now())
                self._watchdog.progress()
                if entry.passage is not None:
                    entry.passage.progress()

        return Attempt(number, self._policy._timeout(self._state, clock.current.now()), progress)

    async def _work(self) -> None:
        queue, task, own_context = self._queue, self.task, tracing.get_current()
        try:
            for taken in itertools.count(1):
                if not taken % _YIELD_EVERY:
                    await asyncio.sleep(0)
                if not queue._ready or self.cancelled or task.cancelling():
                    return
                entry = queue._ready.popleft()
                if entry.wait is not None:
                    continue  # it was cancelled while ready
                entry.worker = self
                token = tracing.attach(entry.context) if entry.context is not own_context else None
                try:
                    await self._attempt(entry)
                except _STOPS:
                    if entry.worker is self:
                        if not (self.cancelled or task.cancelling()):
                            telemetry.logger.warning("policy %s: a handler cancelled its item", self._policy.name)
                        queue._end(entry, None, asyncio.CancelledError())
                    raise
                except BaseException as fault:  # of a predicate, a rule or `recover`
                    telemetry.hook_failed(self._policy.name, fault)
                    if entry.worker is self:
                        await self._end_with(entry, fault)
                finally:
                    if token is not None:
                        tracing.detach(token)
        finally:
            self._watchdog.close()

    async def _attempt(self, entry: Entry) -> None:
        queue = self._queue
        if queue._source is not self._policy and queue._source.current is not self._policy:
            self._adopt(queue._source.current)
        policy = self._policy
        self._state = FRESH if entry.history is None else entry.recall()
        if policy.gates and not (policy._has_deadline and self._expired()):
            passage = self._only_a_token or await self._admit(entry)
            if passage is None:
                return None
            if not passage.grab_token():
                await passage.wait_for_token()
                if not self._pass_breaker(entry, passage):
                    return None
        if policy._has_deadline and self._expired():
            assert entry.error is not None
            self._state = policy._expire(self._with_failure(entry.error), clock.current.now())
            return await self._give_up(entry, entry.error)

        timed = policy.attempt_timeout or policy.progress_timeout
        if timed:
            self._watchdog.start(policy.attempt_timeout, policy.progress_timeout, self.task)
        entry.error, self.running, self._marks, pending = None, True, outcome.marks, _NOT_CALLED
        try:
            result = await (pending := queue._handler(entry.item))
        except BaseException as raised:
            error = self._watchdog.release(raised) or raised
            if self.cancelled:
                raise asyncio.CancelledError from None
            if not isinstance(error, Exception):
                raise
            if pending is not _NOT_CALLED and not inspect.isawaitable(pending):
                raise TypeError("the handler must be async: it returned something that cannot be awaited") from None
        else:
            if timed:
                self._watchdog.release()
            return queue._end(entry, result, None, True)
        finally:
            self.running, pending = False, None
        try:
            return await self._failed(entry, error)
        finally:
            del error  # its traceback holds this frame

    def _adopt(self, policy: Policy) -> None:
        self._policy = policy
        # A passage that has only a limiter holds nothing, so one serves every attempt.
        self._only_a_token = Passage(policy) if policy.gates.keys() == {"limiter"} else None

    async def _admit(self, entry: Entry) -> Passage | None:
        """None if the entry has been put aside to wait for a gate, which costs it no retry."""
        queue, passage, is_retry = self._queue, entry.passage, entry.history is not None
        passage = entry.passage = passage or Passage(self._policy, entry.group)
        if passage.slots is not None and not passage.claim_slot(queue._granter(entry)):
            queue._park_until(entry, self._deadline())
            return None
        if not self._pass_breaker(entry, passage):
            return None
        if passage.budget is not None and is_retry and not await passage.budget._allow_async(patient=True):
            telemetry.refused(passage.policy, passage.budget._label())
            queue._hold(entry, "budget", ASK_AGAIN_SECONDS, self._deadline())
            return None
        if not is_retry:
            passage.dispatch_first()
        return passage

    def _pass_breaker(self, entry: Entry, passage: Passage) -> bool:
        if passage.breaker is None or passage.pass_breaker():
            return True
        self._queue._hold(entry, "breaker", passage.breaker._ask_again_in(), self._deadline())
        return False

    async def _failed(self, entry: Entry, error: Exception) -> None:
        queue, policy, state = self._queue, self._policy, self._state
        failure = read_for(error, policy.classify._predicates, self._marks, queue)
        self._state = state = policy._fail(state, failure, state.counted + 1, clock.current.now(), random())
        decision = state.decision
        if entry.passage is not None:
            entry.passage.leave_after(decision)
            entry.passage = None
        if decision.action is DONE:
            result = queue._recover(error) if queue._recover else None
            queue._end(entry, await result if inspect.isawaitable(result) else result, None)
        elif decision.action is GIVE_UP:
            await self._give_up(entry, error)
        else:
            telemetry.retried(policy.name, decision, _subject(entry))
            clock.current.note_wait(decision.delay or 0.0)
            entry.remember(state)
            if policy._has_deadline or queue._source is not policy:  # a reload may bring a deadline
                entry.error = error
            item = entry.item
            queue._retry(entry, decision.retry_at or 0.0)
            if queue._on_retry:
                await self._call_hook(queue._on_retry, item, error, decision)
            if entry.error is error:
                _drop_frames(error)

    async def _give_up(self, entry: Entry, error: Exception) -> None:
        queue, decision = self._queue, self._state.decision
        outcome.mark(error, self._policy.name, decision, by=queue)
        telemetry.gave_up(self._policy.name, decision, _subject(entry))
        await self._end_with(entry, error)

    async def _end_with(self, entry: Entry, error: BaseException) -> None:
        queue, item, hooks = self._queue, entry.item, entry.hooks or ()
        queue._end(entry, None, error)
        for hook in hooks if queue._on_give_up in (None, *hooks) else (*hooks, queue._on_give_up):
            await self._call_hook(hook, item, error)

    async def _call_hook(self, hook: Any, *arguments: object) -> None:
        try:
            await settle(hook(*arguments))
        except Exception as error:
            telemetry.hook_failed(self._policy.name, error)

    def _expired(self) -> bool:
        """Whether this retry is too late. For a first attempt, the deadline's clock starts here."""
        if not self._policy._has_deadline:
            return False
        if self._state.decision.action is not RETRY:
            self._state = State(since=clock.current.now())
            return False
        return self._policy._expire(self._state, clock.current.now()) is not self._state

    def _deadline(self) -> float | None:
        return self._policy._cutoff(self._state) if self._state.decision.action is RETRY else None

    def _with_failure(self, error: Exception) -> State:
        failure = for_storage(read_for(error, False))
        return attrs.evolve(self._state, decision=attrs.evolve(self._state.decision, failure=failure))


def _drop_frames(error: BaseException) -> None:
    """Or a waiting item would keep its handler's locals alive."""
    unseen: list[BaseException | None] = [error]
    while unseen:
        if (link := unseen.pop()) is not None and link.__traceback__ is not None:
            BaseException.with_traceback(link, None)
            unseen += [
                link.__cause__,
                link.__context__,
                *(link.exceptions if isinstance(link, BaseExceptionGroup) else ()),
            ]


def _subject(entry: Entry) -> object:
    """A key may be logged. An item is an argument, and may hold a secret."""
    return None if entry.key is entry.item else entry.key
