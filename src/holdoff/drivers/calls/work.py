"""A function that is to be retried: what sort it is, and how a run of it begins."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from holdoff.core.policy import Policy, PolicySource, plan_of
from holdoff.drivers.arguments import hedges_here
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import Arguments, Function, call_async
from holdoff.drivers.calls.run import Options, Run
from holdoff.engine.admission import Admission
from holdoff.gates.protocol import Refusal, Wait


class Work:
    """What all calls of one function under one policy share."""

    def __init__(
        self,
        source: PolicySource,
        options: Options,
        function: Function,
        group: Function | None = None,
        cost: Function | None = None,
        rewind: inputs.Rewind = True,
    ) -> None:
        self.source, self.options, self.group, self.rewind = source, options, group, rewind
        self.cost = cost
        # Whether even a first attempt needs a `Run`, and so cannot take the short cut.
        self.needs_run = bool(options.read_result or options.settle or options.exposes or cost)
        self.name: str | None = getattr(function, "__qualname__", None)
        # `bound` stands for what the function carries, in a wrapper's look at the classes of the arguments.
        self.function, self.bound = function, () if inputs.carries_nothing(function) else (functools.partial(function),)
        self.can_hedge = False

    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inputs.Inputs | None:
        return inputs.find(self.function, args, kwargs, self.rewind) if self.rewind else None

    def may_have_deadline(self) -> bool:
        return self.source is not self.source.current or plan_of(self.source.current).has_deadline

    def watches_attempts(self, policy: Policy) -> bool:
        """Whether even the first attempt of an async call needs a run."""
        timed = policy.attempt_timeout or policy.progress_timeout
        return bool(self.needs_run or timed or "hedge" in policy.gates)

    def in_full(self, function: Function, arguments: Arguments, given: inputs.Inputs | None = None) -> Awaitable[Any]:
        """An async call that takes no short cut."""
        run, (args, kwargs) = self.new_run(arguments, given), arguments
        may_hedge = "hedge" in run.policy.gates and self.can_hedge and hedges_here(self.source)
        if may_hedge and not inputs.holds_any(self.function, args, kwargs):
            from holdoff.drivers.calls.hedged import hedged  # it imports asyncio

            function = hedged(run, function)
        return call_async(run, function, arguments)

    def new_run(self, arguments: Arguments, given: inputs.Inputs | None = None) -> Run:
        run = Run(self.source, self.options, self.name, self.group and self.group(*arguments[0], **arguments[1]))
        if self.cost is not None:
            run.costing(self.cost(*arguments[0], **arguments[1]))
        if given is not None:
            run.veto = given.rewind
        return run

    def after_short_cut(
        self,
        arguments: Arguments,
        admission: Admission | None,
        answer: Wait | Refusal | None,
        began: float | None,
        last_mark: int,
    ) -> Run:
        run = Run(self.source, self.options, self.name, admission.group) if admission else self.new_run(arguments)
        run.take_over(admission, answer, began)
        run.last_mark = last_mark
        return run

    def after_failure(
        self,
        arguments: Arguments,
        error: Exception,
        last_mark: int,
        admission: Admission | None = None,
        began: float | None = None,
    ) -> Run:
        """The run that goes on from a short cut whose attempt has failed."""
        run = self.after_short_cut(arguments, admission, None, began, last_mark)
        run.raised(error)
        return run


def check_function(function: object, user: str) -> None:
    if not callable(function):
        raise TypeError(f"{type(function).__name__} is not callable; give {user} the function, not its result")
    if _is(function, inspect.isgeneratorfunction) or _is(function, inspect.isasyncgenfunction):
        cure = "use holdoff.stream, or put retry above @contextmanager"
        raise TypeError(f"{user} cannot see the errors of a generator function; {cure}")


def _is(function: Any, test: Callable[[Any], bool]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return test(function) or test(type(function).__call__)


def is_async(function: Any) -> bool:
    # A grpc.aio stub method is known in advance, so that even its first attempt never blocks the loop.
    return _is(function, inspect.iscoroutinefunction) or _is(function, _is_aio_stub_method)


def _is_aio_stub_method(function: Any) -> bool:
    return any(
        cls.__module__.startswith("grpc.aio") and cls.__name__ == "UnaryUnaryMultiCallable"
        for cls in type(function).__mro__
    )
