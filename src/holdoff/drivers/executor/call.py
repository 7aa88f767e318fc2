"""One submitted call. It is a run that never sleeps: it says what it waits for, and any thread may take it further."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any

from holdoff import clock, marks, telemetry
from holdoff.core.decision import Decision
from holdoff.core.policy import PolicySource
from holdoff.drivers import hosts
from holdoff.drivers.arguments import refuse_async_limiter, refuse_awaitable
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import Arguments, Function
from holdoff.drivers.calls.run import Hook, Options, Run
from holdoff.drivers.raising import drop_frames
from holdoff.engine.execution import BACK_OFF, Step
from holdoff.gates.protocol import Refusal, Wait

NEEDS_A_LOOP = "RetryExecutor runs plain functions on threads; for async work, use holdoff.RetryQueue"


class Call(Run):
    """It belongs to one thread at a time."""

    __slots__ = ("_arguments", "_function", "_inputs", "_rewinds")

    def __init__(
        self,
        source: PolicySource,
        options: Options,
        group: Hashable,
        function: Function,
        arguments: Arguments,
        rewinds: bool,
    ) -> None:
        super().__init__(source, options, getattr(function, "__qualname__", None), group)
        self.host = hosts.QUEUE
        self._function, self._arguments, self._rewinds = function, arguments, rewinds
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
        args, kwargs = self._arguments
        if self._rewinds:
            self._take_inputs()
        self.last = self.state.unread = None
        self.last_mark = marks.latest
        try:
            value = self._function(*args, **kwargs)
        except BaseException as error:
            return self.raised(error)
        if inspect.iscoroutine(value):
            value.close()
            raise TypeError(f"the function returned a coroutine. {NEEDS_A_LOOP}")
        return self.returned(value)

    def outcome(self) -> Any:
        """Return or raise what the future gets."""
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
            function, (args, kwargs) = self._function, self._arguments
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
