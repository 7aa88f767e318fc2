"""One submitted call. It is a run that never sleeps: it says what it waits for, and any thread may take it further."""

from collections.abc import Hashable
from types import CoroutineType
from typing import Any, NamedTuple

from holdoff import clock, marks, telemetry
from holdoff.core.decision import Decision
from holdoff.core.policy import PolicySource
from holdoff.drivers import hosts, within
from holdoff.drivers.arguments import refuse_async_limiter, refuse_awaitable
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import Arguments, Function, exposed
from holdoff.drivers.calls.run import Hook, Options, Run
from holdoff.drivers.raising import drop_frames
from holdoff.engine.execution import BACK_OFF, SUCCEEDED, Step
from holdoff.gates.protocol import Refusal, Wait

NEEDS_A_LOOP = "RetryExecutor runs plain functions on threads; for async work, use holdoff.RetryQueue"


class Job(NamedTuple):
    """What an executor's user gave it."""

    source: PolicySource
    options: Options
    rewind: inputs.Rewind


# The arguments of `Call`, in a plain tuple, which is the quickest thing to make.
Submitted = tuple[Job, Function, Arguments, Hashable, float, within.Limit | None]


class Call(Run):
    """It is made and used in a context of its own, and belongs to one thread at a time."""

    __slots__ = ("_arguments", "_function", "_inputs", "_within")

    def __init__(
        self,
        job: Job,
        function: Function,
        arguments: Arguments,
        group: Hashable,
        cost: float,
        limit: within.Limit | None,
    ) -> None:
        Run.__init__(self, job.source, job.options, getattr(function, "__qualname__", None), group)
        self.host, self.cost = hosts.QUEUE, cost
        self._function, self._arguments = function, arguments
        self._inputs = inputs.find(function, *arguments, job.rewind) if job.rewind else None
        # A limit of its own, since the submitter's is lifted once its block is over and its time is up.
        self._within = limit and within.Limit(limit.began, limit.seconds)
        if self._within is not None:
            within.limits.set((self._within,))
            self.send_nothing_late()
        if job.options.exposes:
            exposed.set(self)

    def next_step(self) -> Step | Wait | Refusal:
        """As `next`, but it calls `on_retry`, and waits here for a shared gate's server to reply."""
        if self.source is not self.policy:
            refuse_async_limiter(self.source.current)  # a reload can bring one
        if self.veto is not None:
            self._apply_veto(self.veto)
        while isinstance(step := self.next(clock.current.now() if self.needs_time else 0.0), Wait) and step.pending:
            self._wait_at_gate(step, blocking=True)
        if step is BACK_OFF:
            clock.current.note_wait(self.state.delay)
            if self.options.on_retry is not None:
                self._call_hook(self.options.on_retry, self.state.retry())
            if self.last_raised:
                drop_frames(self.last)
        return step

    def attempt(self) -> None:
        if self._inputs is not None:
            self.veto = self._inputs.rewind
        self.last = None
        self.last_mark = marks.latest
        try:
            value = self._function(*self._arguments[0], **self._arguments[1])
        except BaseException as error:
            return self.raised(error)
        if type(value) is CoroutineType:
            value.close()
            raise TypeError(f"the function returned a coroutine. {NEEDS_A_LOOP}")
        return self.returned(value)

    def outcome(self) -> Any:
        """Return or raise what the future gets."""
        if self.decision is SUCCEEDED:
            return self.result()
        self.announce()
        result = self.result()
        if self.has_stand_in:
            refuse_awaitable(result)
        return result

    def close(self) -> None:
        self.cancel()
        if self._inputs is not None:
            self._inputs.close()
        if self._within is not None:
            self._within.is_open = False

    def _call_hook(self, hook: Hook, decision: Decision) -> None:
        try:
            refuse_awaitable(hook(self.last, decision))
        except Exception as fault:
            telemetry.hook_failed(self.policy.name, fault)
