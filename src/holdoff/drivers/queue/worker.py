"""A queue's worker: it takes ready entries one at a time, and runs one attempt of each."""

import asyncio
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from opentelemetry import context as tracing

from holdoff import clock, marks, telemetry
from holdoff.core.decision import DONE, Decision
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource, plan_of
from holdoff.drivers import hosts
from holdoff.drivers.arguments import settle
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.attempts import Attempt
from holdoff.drivers.queue.entries import Entries, Entry, GiveUpHook
from holdoff.drivers.racing import TaskRace
from holdoff.drivers.raising import drop_frames
from holdoff.drivers.watchdog import Watchdog
from holdoff.engine.admission import SUCCESS, Admission
from holdoff.engine.execution import BACK_OFF, FINISHED, Execution, Step
from holdoff.engine.race import Send, is_hedged
from holdoff.gates import waiting
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.limiter import READY
from holdoff.gates.protocol import Refusal, Wait
from holdoff.readers.exceptions import read_for

_NOT_CALLED: Any = object()
_YIELD_EVERY = 256  # items, for a handler that never suspends
_STOPS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit)


class Job(NamedTuple):
    """What a queue's user gave it."""

    source: PolicySource
    handler: Callable[[Any], Awaitable[Any]]
    recover: Callable[[Exception], Any] | None
    on_retry: Callable[[Any, Exception, Decision], object] | None
    on_give_up: GiveUpHook | None


class Worker:
    """Lives while entries are ready. Cancelling an item cancels its worker, and the queue starts another.

    A first attempt that no gate holds back takes a short cut: it gets an execution only if it comes to need one.
    """

    task: "asyncio.Task[None]"

    def __init__(self, job: Job, entries: Entries) -> None:
        self._job, self._entries, self._policy = job, entries, job.source.current
        self._is_live = job.source is not self._policy
        self._may_have_deadline = self._is_live or plan_of(self._policy).has_deadline
        self._watchdog = Watchdog(self._policy)
        self._bucket = _lone_bucket(self._policy)
        self._hedges = "hedge" in self._policy.gates
        self._race: TaskRace | None = None  # of the running attempt
        self.running = False  # the handler has been called and has not returned
        self.committed = self._cancelled = False
        self.is_leaving = False  # it takes no more entries
        # Of an attempt on the short cut.
        self._admission: Admission | None = None
        self._began: float | None = None

    def cancel(self) -> None:
        if not self._cancelled:
            self.committed = self._cancelled = self.is_leaving = True
            self.task.cancel()

    def attempt(self, entry: Entry) -> Attempt:
        execution = self._execution(entry)

        def progress() -> None:
            if entry.execution is execution and self.running and (self._race is None or self._race.commit()):
                execution.progress(clock.current.now())
                self._watchdog.progress()

        def settle_cost(cost: float) -> bool:
            is_running = entry.execution is execution and self.running
            if is_running and (self._race is None or self._race.commit()):  # a send that has its reply has won
                execution.settle(cost)
            return is_running

        return Attempt(execution.number, execution.time_left(clock.current.now()), progress, settle_cost)

    async def work(self) -> None:
        if not hasattr(self, "task"):  # started eagerly, inside the `add` that made it
            await asyncio.sleep(0)
        take, handler, task, own_context = (
            self._entries.scheduler.take,
            self._job.handler,
            self.task,
            tracing.get_current(),
        )
        try:
            for taken in itertools.count(1):
                if not taken % _YIELD_EVERY:
                    await asyncio.sleep(0)
                if self.is_leaving or task.cancelling() or (entry := take()) is None:
                    return
                token = tracing.attach(entry.context) if entry.context is not own_context else None
                try:
                    if self._starts_at_once(entry) or await self._may_start(entry):
                        last_mark, pending = marks.latest, _NOT_CALLED
                        try:
                            result = await (pending := self._hedged(entry) if self._hedges else handler(entry.item))
                        except BaseException as raised:
                            self._failed(entry, raised, pending, last_mark)
                        else:
                            self._succeeded(entry, result)
                            result = pending = None
                            continue
                        pending = None
                        await self._retry_or_finish(entry)
                except _STOPS:
                    if entry.worker is self and not (self._cancelled or task.cancelling()):
                        telemetry.logger.warning("policy %s: a handler cancelled its item", self._policy.name)
                    self._end_with(entry, asyncio.CancelledError())
                    raise
                except BaseException as fault:  # of a predicate, a rule, a gate or `recover`
                    telemetry.hook_failed(self._policy.name, fault)
                    await self._give_up(entry, fault)
                finally:
                    if token is not None:
                        tracing.detach(token)
        finally:
            self._watchdog.close()

    def _starts_at_once(self, entry: Entry) -> bool:
        """Take an entry in hand, and start it on the short cut if that is open to it."""
        entry.worker, entry.due, self.committed = self, 0.0, False
        if self._is_live and (current := self._job.source.current) is not self._policy:
            self._policy, self._bucket, self._hedges = current, _lone_bucket(current), "hedge" in current.gates
        if entry.history is not None or entry.execution is not None or entry.lane is not None:
            return False
        policy, bucket = self._policy, self._bucket
        # A lone bucket's free token needs no admission: there is no order to keep, and nothing to give back.
        if policy.gates and not (
            bucket
            and not (bucket.per_group or bucket.weighted or bucket.pause_on_hint)
            and bucket.__aenter__() is READY
        ):
            admission = self._admission = Admission(policy, hosts.QUEUE, entry.key, entry.group)
            admission.cost = entry.cost
            if (answer := admission.ask()) is not None:
                self._execution(entry, answer)
                return False
        if self._may_have_deadline:
            self._began = clock.current.now()
        self.running = self.committed = True
        if policy.attempt_timeout or policy.progress_timeout:
            self._watchdog.start(policy, self.task)
        return True

    async def _hedged(self, entry: Entry) -> Any:
        execution, handler, item, last_mark = self._execution(entry), self._job.handler, entry.item, marks.latest
        if not is_hedged(execution) or inputs.holds_any(None, (item,), {}):
            return await handler(item)

        def judge(send: Send) -> Failure | None:
            return (
                None
                if send.error is None
                else read_for(send.error, execution.policy, marks.since(last_mark, self._entries))
            )

        self._race = TaskRace(execution, lambda number: handler(item), judge, may_commit=True)
        try:
            return await self._race.run(self._watchdog)
        finally:
            self._race = None

    def _succeeded(self, entry: Entry, result: Any) -> None:
        self.running = False
        if self._watchdog.task is not None:
            self._watchdog.release()
        if self._admission is not None:
            self._admission.release(SUCCESS)
            self._admission = None
        elif entry.execution is not None:
            entry.execution.succeeded()
        self._entries.end(entry, result, None)

    def _failed(self, entry: Entry, raised: BaseException, pending: object, last_mark: int) -> None:
        """Count what the handler raised. What is never retried is raised again."""
        self.running, error = False, self._watchdog.release(raised) or raised
        if self._cancelled:
            raise asyncio.CancelledError from None
        if not isinstance(error, Exception):
            raise error
        if pending is not _NOT_CALLED and not inspect.isawaitable(pending):
            raise TypeError("the handler must be async: it returned something that cannot be awaited") from None
        execution, entry.error = self._execution(entry), error
        execution.is_awaited = entry.hooks is None  # it was only submitted
        execution.failed(read_for(error, execution.policy, marks.since(last_mark, self._entries)), clock.current.now())

    async def _may_start(self, entry: Entry) -> bool:
        """Start an entry by way of its execution. False if it has ended, or been set aside to wait for a gate."""
        execution = entry.execution or self._new_execution(entry)
        while isinstance(step := execution.next(clock.current.now()), Wait) and step.pending:
            assert execution.admission is not None
            await waiting.suspend(execution.admission, step, execution.latest_start - clock.current.now())
        if not isinstance(step, Step):
            entry.worker = None
            if not self._entries.scheduler.hold(entry, execution, step):
                entry.execution = None
            elif isinstance(step, Wait) and execution.admission is not None:
                waiting.note(execution.admission, step)
            return False
        self._entries.scheduler.passed(entry)
        if step is FINISHED:
            await self._retry_or_finish(entry)
            return False
        entry.error, self.running, self.committed = None, True, True
        self._watchdog.start(execution.policy, self.task)
        return True

    def _execution(self, entry: Entry, answer: Wait | Refusal | None = None) -> Execution:
        """The entry's execution, which on the short cut is made now."""
        if entry.execution is None:
            self._new_execution(entry).take_over(self._admission, answer, None if answer else self._began)
            self._admission = None
        assert entry.execution is not None
        return entry.execution

    def _new_execution(self, entry: Entry) -> Execution:
        execution = entry.execution = Execution(self._job.source, hosts.QUEUE, entry.key, entry.group, entry.unpack())
        execution.cost = entry.cost
        if entry.key is entry.item:  # a key may be logged, but an item is an argument, and may hold a secret
            execution.subject = None
        if entry.error is not None:
            execution.state.whole_failure = read_for(entry.error, execution.policy, marks.since(marks.latest))
        return execution

    async def _retry_or_finish(self, entry: Entry) -> None:
        job, execution, error = self._job, entry.execution, entry.error
        assert execution is not None
        assert error is not None
        if execution.next(clock.current.now()) is BACK_OFF:
            return await self._retry(entry, execution, error)
        assert execution.decision is not None
        if execution.decision.action is DONE:
            result = job.recover(error) if job.recover else None
            return self._entries.end(entry, await result if inspect.isawaitable(result) else result, None)
        marks.mark(error, execution.policy.name, execution.decision, by=self._entries)
        return await self._give_up(entry, error)

    async def _retry(self, entry: Entry, execution: Execution, error: Exception) -> None:
        state, item = execution.state, entry.item
        clock.current.note_wait(state.delay)
        if not self._may_have_deadline:
            entry.error = None
        self._entries.retry(entry, state)
        if self._job.on_retry:
            await self._call_hook(self._job.on_retry, item, error, state.retry())
        if entry.error is error:
            drop_frames(error)

    async def _give_up(self, entry: Entry, error: BaseException) -> None:
        item, hooks, for_all = entry.item, entry.hooks or (), self._job.on_give_up
        if self._end_with(entry, error):
            for hook in hooks if for_all in (None, *hooks) else (*hooks, for_all):
                await self._call_hook(hook, item, error)

    def _end_with(self, entry: Entry, error: BaseException) -> bool:
        """End the entry with an error. False if it has already left this worker."""
        if entry.worker is not self:
            return False
        if self._admission is not None:
            self._admission.cancel()
            self._admission = None
        self._entries.scheduler.passed(entry)
        self._entries.end(entry, None, error)
        return True

    async def _call_hook(self, hook: Any, *arguments: object) -> None:
        try:
            await settle(hook(*arguments))
        except Exception as error:
            telemetry.hook_failed(self._policy.name, error)


def _lone_bucket(policy: Policy) -> TokenBucket | None:
    """The policy's only gate, if that is a `TokenBucket`. A subclass does not count, since its `admit` may do more."""
    limiter = policy.gates.get("limiter")
    return limiter if len(policy.gates) == 1 and type(limiter) is TokenBucket else None
