"""One submitted call. It is a run that never sleeps: it says what it waits for, and any thread may take it further."""

import functools
from collections.abc import Hashable
from types import CoroutineType
from typing import Any, NamedTuple

from holdoff import clock, marks, telemetry
from holdoff.core.decision import Decision
from holdoff.core.policy import PolicySource
from holdoff.drivers import hosts
from holdoff.drivers.arguments import refuse_async_limiter, refuse_awaitable
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import Function
from holdoff.drivers.calls.run import Hook, Options, Run
from holdoff.drivers.raising import drop_frames
from holdoff.engine.execution import BACK_OFF, SUCCEEDED, Step
from holdoff.gates.protocol import Refusal, Wait

NEEDS_A_LOOP = "RetryExecutor runs plain functions on threads; for async work, use holdoff.RetryQueue"


class Job(NamedTuple):
    """What an executor's user gave it."""

    source: PolicySource
    options: Options
    rewind: bool


Submitted = tuple[Job, Function, tuple[Any, ...], dict[str, Any], Hashable, float]  # the arguments of `Call`


class Call(Run):
    """It belongs to one thread at a time."""

    __slots__ = ("_args", "_function", "_inputs", "_kwargs", "_rewinds")

    def __init__(
        self, job: Job, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any], group: Hashable, cost: float
    ) -> None:
        Run.__init__(self, job.source, job.options, getattr(function, "__qualname__", None), group)
        self.host, self.cost = hosts.QUEUE, cost
        self._function, self._args, self._kwargs = function, args, kwargs
        is_plain = inputs.PLAIN.issuperset(map(type, (*args, *kwargs.values()) if kwargs else args))
        self._rewinds = job.rewind and (not is_plain or isinstance(function, functools.partial))
        self._inputs: inputs.Inputs | None = None

    def next_step(self) -> Step | Wait | Refusal:
        """As `next`, but it calls `on_retry`, and waits here for a shared gate's server to reply."""
        if self.source is not self.policy:
            refuse_async_limiter(self.source.current)  # a reload can bring one
        if self.veto is not None:
            self._apply_veto(self.veto)
        while isinstance(step := self.next(clock.current.now()), Wait) and step.pending:
            self._wait_at_gate(step, blocking=True)
        if step is BACK_OFF:
            clock.current.note_wait(self.state.delay)
            if self.options.on_retry is not None:
                self._call_hook(self.options.on_retry, self.state.retry())
            if self.last_raised:
                drop_frames(self.last)
        return step

    def attempt(self) -> None:
        if self._rewinds:
            self._take_inputs()
        self.last = self.state.unread = None
        self.last_mark = marks.latest
        try:
            value = self._function(*self._args, **self._kwargs)
        except BaseException as error:
            return self.raised(error)
        if type(value) is CoroutineType:
            value.close()
            raise TypeError(f"the function returned a coroutine. {NEEDS_A_LOOP}")
        return self.returned(value)

    def outcome(self) -> Any:
        """Return or raise what the future gets."""
        if self._inputs is not None:
            self._inputs.__exit__()  # now, since whoever sees the outcome may use the same file again
        if self.decision is SUCCEEDED:
            return self.result()
        self.announce()
        result = self.result()
        if self.has_stand_in:
            refuse_awaitable(result)
        return result

    def close(self) -> None:
        super().close()
        if self._inputs is not None:
            self._inputs.__exit__()

    def _take_inputs(self) -> None:
        """Before each attempt, since files keep track of the thread that uses them."""
        if self.number == 1:
            function, args, kwargs = self._function, self._args, self._kwargs
            while isinstance(function, functools.partial):
                args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
            named = functools.partial(inputs.by_name, function, args, kwargs)
            self._inputs = inputs.find(getattr(function, "__func__", function), [*args, *kwargs.values()], named)
        if self._inputs is not None:
            self.veto = self._inputs.__enter__().rewind

    def _call_hook(self, hook: Hook, decision: Decision) -> None:
        try:
            refuse_awaitable(hook(self.last, decision))
        except Exception as fault:
            telemetry.hook_failed(self.policy.name, fault)
