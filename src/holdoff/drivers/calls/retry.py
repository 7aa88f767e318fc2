"""`retry`: a policy around a function, sync or async.

The wrappers take a short cut: they ask the gates and make the first attempt with no `Run`, which is made only for a
wait or a failure. They reach shared objects through modules, since cloudpickle copies whatever else a closure names.
They pass no `**kwargs` when there are none, which saves a copy, and so pays for the look at the arguments.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from holdoff import clock, marks
from holdoff.core.backoff import Backoff
from holdoff.core.classify import Classify, Patterns
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource, plan_of
from holdoff.drivers import hosts
from holdoff.drivers.arguments import check_functions, refuse_async_limiter, refuse_hedge, source_of
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import (
    Arguments,
    Function,
    call,
    call_async,
    call_without_blocking_a_loop,
    go_on_async,
)
from holdoff.drivers.calls.managers import around_entering
from holdoff.drivers.calls.run import Hook, Options, Run
from holdoff.engine.admission import SUCCESS, Admission
from holdoff.gates.protocol import Refusal, Wait

P = ParamSpec("P")
R = TypeVar("R")


def retry(
    policy: PolicySource | None = None,
    *,
    on: Patterns | None = None,
    retries: int | None = None,
    read_result: Callable[[Any], Failure | bool | None] | None = None,
    recover: Callable[[Any], Any] | None = None,
    on_retry: Hook | None = None,
    on_give_up: Hook | None = None,
    group: Callable[..., Hashable] | None = None,
    cost: Callable[..., float] | None = None,
    settle: Callable[[Any], float | None] | None = None,
    rewind: bool = True,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function, or anything that returns an awaitable, so that it is retried under a policy.

    The short form, `retry(on=ConnectionError, retries=5)`, makes a policy with that total (3 if not given) and
    the default backoff. On giving up, the caller gets the function's own last exception or value.

    `read_result(value)` says whether a returned value is a failure: a `Failure`, True, or else None or False.
    `recover(error)` gives the value for a failure classed `success`. The hooks get the error or value, and the
    `Decision`. `group` gets the call's arguments, and names its group for gates that are `per_group`. `cost` gets
    them too, and says what each attempt takes from a weighted limiter. `settle(value)` gives a success's true cost.

    A file among the arguments is rewound for a retry. If one cannot be, or a body that is an iterator has been read,
    the call gives up by rule `body_consumed`. `rewind=False` leaves both to the function.
    """
    if callable(policy):
        raise TypeError("say what to retry: @retry(policy), or @retry(on=ConnectionError)")
    if policy is not None and (on is not None or retries is not None):
        raise TypeError("give either a policy, or on= and retries=")
    if policy is None and on is None and read_result is None:
        raise TypeError("say what to retry: give a policy, or on=")
    if inspect.iscoroutinefunction(read_result):
        raise TypeError("read_result cannot be async; read what it needs inside the function")
    check_functions(cost=cost, settle=settle)
    if policy is None:
        from holdoff.rules.limits import TotalLimit  # as little as possible is imported up front

        total = TotalLimit(3 if retries is None else retries)
        policy = Policy(Classify(transient=() if on is None else on), total, Backoff())
    source, options = source_of(policy), Options(on_retry, on_give_up, recover, read_result, settle)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise TypeError(f"{type(function).__name__} is not callable; give retry the function, not its result")
        if _is(function, inspect.isgeneratorfunction) or _is(function, inspect.isasyncgenfunction):
            cure = "use holdoff.stream, or put retry above @contextmanager"
            raise TypeError(f"retry cannot see the errors of a generator function; {cure}")
        calls = _Calls(source, options, function, group, cost, rewind)
        if (wrapper := around_entering(function, calls.wrap_entering)) is None:
            wrapper = calls.wrap(function)
        else:
            refuse_hedge(source, "a context manager")
        # A callable object's attributes are its own state, and are not copied.
        updated = ("__dict__",) if inspect.isroutine(function) else ()
        return functools.update_wrapper(wrapper, function, updated=updated)

    return decorate


class _Calls:
    """What all calls of one decorated function share."""

    def __init__(
        self,
        source: PolicySource,
        options: Options,
        function: Function,
        group: Function | None,
        cost: Function | None,
        rewind: bool,
    ) -> None:
        self.source, self.options, self.group, self.rewind = source, options, group, rewind
        self.cost = cost
        self.needs_run = bool(options.read_result or options.settle or cost)  # even for a first attempt
        self.name: str | None = getattr(function, "__qualname__", None)
        self.function, self.bound = function, _bound_arguments(function)
        self.is_method, self.underlying = _takes_self(function), _underlying(function)
        self.can_hedge = False

    def wrap(self, function: Function) -> Function:
        if not _is_async(function):
            refuse_hedge(self.source, "a plain function", "make it `async def`, ")
            return _wrap_sync(function, self)
        self.can_hedge = True
        return _wrap_async(function, self)

    def wrap_entering(self, enter: Function) -> Function:
        return _wrap_async(enter, self) if _is_async(enter) else _wrap_sync(enter, self, is_sync=True)

    def inputs_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inputs.Inputs | None:
        if not self.rewind:
            return None
        # A method's own object is not its input, even if that is a file.
        given = [*(args[1:] if self.is_method else args), *kwargs.values(), *self.bound]
        return inputs.find(self.underlying, given, functools.partial(inputs.by_name, self.function, args, kwargs))

    def may_have_deadline(self) -> bool:
        return self.source is not self.source.current or plan_of(self.source.current).has_deadline

    def watches_attempts(self, policy: Policy) -> bool:
        """Whether even the first attempt of an async call needs a run."""
        timed = policy.attempt_timeout or policy.progress_timeout
        return bool(self.needs_run or timed or "hedge" in policy.gates)

    def in_full(self, function: Function, arguments: Arguments, given: inputs.Inputs | None = None) -> Awaitable[Any]:
        """An async call that takes no short cut."""
        run, (args, kwargs) = self.new_run(arguments, given), arguments
        if "hedge" in run.policy.gates and self.can_hedge and not inputs.holds_any([args, kwargs, self.bound]):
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


def _wrap_async(function: Function, calls: _Calls) -> Function:
    source, timed, bound = calls.source, calls.may_have_deadline(), calls.bound
    quick: Policy | None = None  # the policy, once it is known to allow the short cut

    async def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal quick
        for value in (*args, *kwargs.values(), *bound) if kwargs or bound else args:
            if type(value) not in inputs.PLAIN:
                if (given := calls.inputs_of(args, kwargs)) is None:
                    break
                with given:
                    return await calls.in_full(function, (args, kwargs), given)
        began, last_mark, admission = clock.current.now() if timed else None, marks.latest, None
        try:
            policy: Any = source if source is quick else source.current
            if policy is not quick:
                if calls.watches_attempts(policy):
                    return await calls.in_full(function, (args, kwargs))
                quick = policy
            if policy.gates:
                admission = Admission(policy, hosts.CALL, calls.name, calls.group and calls.group(*args, **kwargs))
                if (answer := admission.ask()) is not None:
                    run = calls.after_short_cut((args, kwargs), admission, answer, began, last_mark)
                    return await call_async(run, function, (args, kwargs))
            try:
                value = await (function(*args, **kwargs) if kwargs else function(*args))
            except Exception as error:
                first = error
            else:
                if admission is not None:
                    admission.release(SUCCESS)
                return value
            run = calls.after_short_cut((args, kwargs), admission, None, began, last_mark)
            run.raised(first)
            del first
            return await call_async(run, function, (args, kwargs))
        except BaseException:
            if admission is not None:
                admission.cancel()
            raise

    if timed or bound or source.current.gates or calls.watches_attempts(source.current):
        return retrying
    return _wrap_bare_async(function, calls, retrying)


def _wrap_bare_async(function: Function, calls: _Calls, in_full: Function) -> Function:
    """For a policy that never changes, and asks nothing of a first attempt. A smaller coroutine is quicker to make."""

    async def retrying(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) not in inputs.PLAIN:
                return await in_full(*args, **kwargs)
        last_mark = marks.latest
        try:
            return await (function(*args, **kwargs) if kwargs else function(*args))
        except Exception as error:
            first = error
        run = calls.after_short_cut((args, kwargs), None, None, None, last_mark)
        run.raised(first)
        del first
        return await call_async(run, function, (args, kwargs))

    return retrying


def _wrap_sync(function: Function, calls: _Calls, is_sync: bool = False) -> Function:
    source, timed, bound = calls.source, calls.may_have_deadline(), calls.bound
    refuse_async_limiter(source.current)
    quick: Policy | None = None  # the policy, once it is known to allow the short cut
    plain_type: type | None = object if is_sync else None  # of the last result that was not awaitable
    as_async: Function | None = None  # once one was

    def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal quick, plain_type
        for value in (*args, *kwargs.values(), *bound) if kwargs or bound else args:
            if type(value) not in inputs.PLAIN:
                if as_async is not None or (given := calls.inputs_of(args, kwargs)) is None:
                    break
                with given:
                    value = drive(calls.new_run((args, kwargs), given), (args, kwargs))
                return _using(given, value) if inspect.iscoroutine(value) else value
        policy: Any = source if source is quick else source.current
        if policy is not quick:
            if as_async is not None:
                return as_async(*args, **kwargs)
            refuse_async_limiter(policy)
            if calls.needs_run:
                return drive(calls.new_run((args, kwargs)), (args, kwargs))
            quick = policy
        began, last_mark, admission = clock.current.now() if timed else None, marks.latest, None
        try:
            if policy.gates:
                admission = Admission(policy, hosts.CALL, calls.name, calls.group and calls.group(*args, **kwargs))
                if (answer := admission.ask()) is not None:
                    return drive(
                        calls.after_short_cut((args, kwargs), admission, answer, began, last_mark), (args, kwargs)
                    )
            try:
                value = function(*args, **kwargs) if kwargs else function(*args)
            except Exception as error:
                first = error
            else:
                if type(value) is not plain_type:
                    if inspect.isawaitable(value):
                        run = calls.after_short_cut((args, kwargs), admission, None, began, last_mark)
                        return noting(go_on_async(run, value, function, (args, kwargs)))
                    plain_type = type(value)
                if admission is not None:
                    admission.release(SUCCESS)
                return value
            run = calls.after_short_cut((args, kwargs), admission, None, began, last_mark)
            run.raised(first)
            del first
            return noting(call(run, function, (args, kwargs)))
        except BaseException:
            if admission is not None:
                admission.cancel()
            raise

    def drive(run: Run, arguments: Arguments) -> Any:
        return noting((call if plain_type else call_without_blocking_a_loop)(run, function, arguments))

    def noting(result: Any) -> Any:
        """Learn from a result whether the function is sync."""
        nonlocal as_async, quick, plain_type
        if type(result) is plain_type:
            return result
        if inspect.iscoroutine(result):
            as_async, quick = _wrap_async(function, calls), None
        elif not hasattr(result, "__await__"):
            plain_type = type(result)
        return result

    return retrying


async def _using(given: inputs.Inputs, rest: Awaitable[Any]) -> Any:
    with given:
        return await rest


def _bound_arguments(function: Any) -> tuple[Any, ...]:
    """Those that a partial passes on, if they may hold a file."""
    if not isinstance(function, functools.partial):
        return ()
    given = *function.args, *function.keywords.values(), *_bound_arguments(function.func)
    return tuple(value for value in given if type(value) not in inputs.PLAIN)


def _underlying(function: Any) -> object:
    """What stays the same when a function is bound or decorated afresh for each call."""
    while isinstance(function, functools.partial):
        function = function.func
    return function.__func__ if inspect.ismethod(function) else function


def _takes_self(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return code is not None and code.co_varnames[:1] == ("self",)


def _is(function: Any, test: Callable[[Any], bool]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return test(function) or test(type(function).__call__)


def _is_async(function: Any) -> bool:
    # A grpc.aio stub method is known in advance, so that even its first attempt never blocks the loop.
    return _is(function, inspect.iscoroutinefunction) or _is(function, _is_aio_stub_method)


def _is_aio_stub_method(function: Any) -> bool:
    return any(
        cls.__module__.startswith("grpc.aio") and cls.__name__ == "UnaryUnaryMultiCallable"
        for cls in type(function).__mro__
    )
