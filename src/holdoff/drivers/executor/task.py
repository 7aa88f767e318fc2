"""One submitted call. Its run never sleeps: it says what it waits for, and any thread may take it further."""

import contextvars
from collections.abc import Hashable
from concurrent.futures import Future
from types import CoroutineType
from typing import Any, NamedTuple

from holdoff import clock, telemetry
from holdoff.core.decision import Decision
from holdoff.core.policy import PolicySource
from holdoff.drivers import hosts, scope
from holdoff.drivers.arguments import refuse_awaitable
from holdoff.drivers.raising import drop_frames
from holdoff.drivers.run import Args, Function, Hook, Kwargs, Options, Run
from holdoff.engine.execution import BACK_OFF, SUCCEEDED, Step
from holdoff.engine.scheduler import Item
from holdoff.gates.protocol import Refusal, Wait
from holdoff.safety import inputs

NEEDS_A_LOOP = "RetryExecutor runs plain functions on threads; for async work, use holdoff.RetryQueue"


class Job(NamedTuple):
    """What an executor's user gave it."""

    source: PolicySource
    options: Options
    rewind: inputs.Rewind


class _TaskRun(Run):
    __slots__ = ()

    def call_hook(self, hook: Hook, decision: Decision) -> None:
        try:
            refuse_awaitable(hook(self.last, decision))
        except Exception as fault:
            telemetry.hook_failed(self.policy.name, fault)


class Task(Item):
    """It belongs to one thread at a time, which calls its methods in its `context`."""

    __slots__ = ("_call", "_job", "_terms", "context", "future", "is_cancelled", "is_last", "run")

    def __init__(
        self, job: Job, call: tuple[Function, Args, Kwargs], group: Hashable, cost: float, future: Future[Any]
    ) -> None:
        self._job, self._call, self._terms = job, call, (group, cost, scope.outer())
        self.future, self.context = future, contextvars.copy_context()
        self.run: Run | None = None  # made when a thread first takes it, so that a backlog is light
        self.wait_id = self.lane = None
        self.is_cancelled = False
        self.is_last = False  # someone tried to withdraw it while it ran, so it gets no retry

    @property
    def is_retry(self) -> bool:
        return self.run is not None and self.run.number > 0

    def step(self) -> Step | Wait | Refusal:
        """As `Run.step`, but it calls `on_retry`, and waits here for a shared gate's server to reply."""
        run = self.run or self._new_run()
        while type(step := run.step()) is Wait and step.pending:
            run.wait_at_gate(step, blocking=True)
        if step is BACK_OFF:
            clock.current.note_wait(run.state.delay)
            if run.options.on_retry is not None:
                run.call_hook(run.options.on_retry, run.state.retry())
            if run.last_raised:
                drop_frames(run.last)
        return step

    def attempt(self, run: Run) -> None:
        function, args, kwargs = self._call
        if run.number == 1 and self._job.rewind:
            run.care_for(inputs.find(function, args, kwargs, self._job.rewind))
        run.enter()
        try:
            value = function(*args, **kwargs)
        except BaseException as error:
            return run.raised(error)
        if type(value) is CoroutineType:
            value.close()
            raise TypeError(f"the function returned a coroutine. {NEEDS_A_LOOP}")
        return run.returned(value)

    def outcome(self, run: Run) -> Any:
        """Return or raise what the future gets."""
        if run.decision is SUCCEEDED:
            return run.last
        run.announce()
        return run.result()

    def close(self) -> None:
        """The scheduler and the future refer to a task long after it has left, so let go of its arguments."""
        if self.run is not None:
            self.run.close()
        del self.run, self.context, self._call, self._terms

    def _new_run(self) -> Run:
        job, (group, cost, outer) = self._job, self._terms
        name = getattr(self._call[0], "__qualname__", None)
        run = self.run = _TaskRun(job.source, job.options, name, group, hosts.QUEUE)
        run.cost, run.is_awaited = cost, True
        run.send_nothing_late(outer)
        return run
