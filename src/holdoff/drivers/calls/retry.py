"""`retry`: a policy around a function, sync or async."""

import functools
import inspect
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from holdoff.core import values
from holdoff.core.backoff import Backoff, Delay
from holdoff.core.classify import Classify, Patterns
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource
from holdoff.drivers.arguments import Driver, check_function, check_functions, check_hooks, is_async, source_of, stop_of
from holdoff.drivers.calls.plain import DecoratedWork, deferring_of, entered
from holdoff.drivers.calls.work import Work, retrying, retrying_async
from holdoff.drivers.run import Function, Hook, Options
from holdoff.safety.inputs import Rewind, rewind_choice

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")

_PLAIN = Driver("a plain function", "make it `async def`, ", blocks=True)
_LONGEST_HINT = 60.0  # seconds, in the short form

if TYPE_CHECKING:
    from collections.abc import Awaitable, Coroutine
    from contextlib import _AsyncGeneratorContextManager as AsyncManager
    from contextlib import _GeneratorContextManager as Manager
    from typing import Generic, TypedDict, Unpack

    from holdoff.gates.stop import Flag

    class _Others(TypedDict, total=False):
        on: Patterns | None
        retries: int | None
        backoff: Delay | values.Duration | None
        budget: bool | None
        read_result: Callable[[Any], Failure | bool | None] | None
        recover: Callable[[Any], Any] | None
        on_retry: Hook | None
        on_give_up: Hook | None
        stop: Flag | None
        expose_attempt: bool
        group: Callable[..., Hashable] | None
        cost: Callable[..., float] | None
        settle: Callable[[Any], float | None] | None
        rewind: Rewind

    class _FallingBack(Generic[F]):
        """A decorator that adds a fallback's type to the result's."""

        @overload
        def __call__(self, function: Callable[P, Awaitable[R]]) -> Callable[P, Coroutine[Any, Any, R | F]]: ...
        @overload
        def __call__(self, function: Callable[P, Manager[R]]) -> Callable[P, Manager[R | F]]: ...
        @overload
        def __call__(self, function: Callable[P, AsyncManager[R]]) -> Callable[P, AsyncManager[R | F]]: ...
        @overload
        def __call__(self, function: Callable[P, R]) -> Callable[P, R | F]: ...
        def __call__(self, function: Any) -> Any: ...


@overload
def retry(
    policy: PolicySource | None = None, *, fallback: None = None, **others: "Unpack[_Others]"
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
@overload
def retry(
    policy: PolicySource | None = None, *, fallback: "Callable[[Any], Awaitable[F]]", **others: "Unpack[_Others]"
) -> "_FallingBack[F]": ...
@overload
def retry(
    policy: PolicySource | None = None, *, fallback: Callable[[Any], F], **others: "Unpack[_Others]"
) -> "_FallingBack[F]": ...
def retry(
    policy: PolicySource | None = None,
    *,
    on: Patterns | None = None,
    retries: int | None = None,
    backoff: Delay | values.Duration | None = None,
    budget: bool | None = None,
    read_result: Callable[[Any], Failure | bool | None] | None = None,
    recover: Callable[[Any], Any] | None = None,
    fallback: Callable[[Any], Any] | None = None,
    on_retry: Hook | None = None,
    on_give_up: Hook | None = None,
    stop: "Flag | None" = None,
    expose_attempt: bool = False,
    group: Callable[..., Hashable] | None = None,
    cost: Callable[..., float] | None = None,
    settle: Callable[[Any], float | None] | None = None,
    rewind: Rewind = True,
) -> Any:
    """Decorate a function, or anything that returns an awaitable, so that it is retried under a policy.

    The short form, `retry(on=ConnectionError, retries=5)`, makes a policy with that total (3 if not given). Its
    `backoff` is a `Backoff`, a `Schedule` or the first wait, and it gives up if a server asks for more than a minute.
    While many calls of one function fail, their retries are paced, unless `budget` is False.

    On giving up, the caller gets the function's own last exception or value, or else what `fallback(error)` returns.
    A fallback never answers for an error that no pattern names. Once the event `stop` is set, waits end and calls give
    up by rule `stopped`, as do the retries inside them. With `expose_attempt`, the function can call
    `current_attempt()`.

    `read_result(value)` says whether a returned value is a failure: a `Failure`, True, or else None or False.
    `recover(error)` gives the value for a failure classed `success`. The hooks get the error or value, and the
    `Decision`. `group` gets the call's arguments, and names its group for gates that are `per_group`. `cost` gets
    them too, and says what each attempt takes from a weighted limiter. `settle(value)` gives a success's true cost.

    A file to read is rewound for a retry. If an attempt may have moved any other file or iterator among the arguments,
    the call gives up by rule `body_consumed`. `rewind="writes"` also cuts a written file back, and `rewind=False`
    leaves them all to the function.
    """
    if callable(policy):
        raise TypeError("say what to retry: @retry(policy), or @retry(on=ConnectionError)")
    if policy is not None and (on is not None or retries is not None):
        raise TypeError("give either a policy, or on= and retries=")
    if policy is not None and backoff is not None:
        raise TypeError("backoff= is for the short form; to change a policy, use policy.replace(Backoff(...))")
    if policy is not None and budget is not None:
        raise TypeError("budget= is for the short form; to change a policy, use policy.replace(budget=False)")
    if policy is None and on is None and read_result is None:
        raise TypeError("say what to retry: give a policy, or on=")
    if inspect.iscoroutinefunction(read_result):
        raise TypeError("read_result cannot be async; read what it needs inside the function")
    check_functions(cost=cost, settle=settle)
    check_hooks(read_result=read_result, recover=recover, on_retry=on_retry, on_give_up=on_give_up, group=group)
    if fallback is not None:
        _check_fallback(fallback)
    source = source_of(_short_form(on, retries, backoff, budget) if policy is None else policy)
    options = Options(on_retry, on_give_up, recover, read_result, settle, fallback, stop_of(stop), expose_attempt)
    rewinding = rewind_choice(rewind)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        check_function(function, "retry")
        # A callable object's attributes are its own state, and are not copied.
        updated = ("__dict__",) if inspect.isroutine(function) else ()
        if is_async(function):
            wrapper = retrying_async(Work(source, options, group, cost, rewinding), function)
        else:
            wrapper = retrying(_plain(DecoratedWork(source, options, group, cost, rewinding), function), function)
        return functools.update_wrapper(wrapper, function, updated=updated)

    return decorate


def _plain(work: DecoratedWork, function: Function) -> Work:
    """Refuse what a plain function cannot do. One that `contextmanager` has made is known to defer its work."""
    if deferring := deferring_of(function):
        work.defer_from_now_on(deferring)
        Driver("a context manager", blocks=deferring is entered).accept(work.source)
    else:
        _PLAIN.accept(work.source)
        if work.options.fallback is not None and is_async(work.options.fallback):
            raise TypeError("an async fallback needs an async function; make the function `async def`")
    return work


def _short_form(
    on: Patterns | None, retries: int | None, backoff: Delay | values.Duration | None, budget: bool | None
) -> Policy:
    from holdoff.rules.limits import TotalLimit  # as little as possible is imported up front

    if not isinstance(backoff, Delay):
        if not isinstance(backoff, str | int | float | timedelta | None):
            raise TypeError(
                f"backoff: expected Backoff(...), Schedule([...]) or a duration, not {values.shown(backoff)}"
            )
        backoff = Backoff() if backoff is None else Backoff(values.named("backoff", values.duration)(backoff))
    parts = Classify(transient=() if on is None else on), TotalLimit(3 if retries is None else retries), backoff
    return Policy(*parts, max_hint=_LONGEST_HINT, long_hint="give_up", budget=budget is None or budget)


def _check_fallback(fallback: Any) -> None:
    """Refuse a fallback that cannot take the error. That is done now, since it may first be called in an outage."""
    try:
        inspect.signature(fallback).bind("error")
    except TypeError:
        raise TypeError("fallback: expected a function of the last error, such as lambda error: None") from None
    except ValueError:  # a built-in may have no signature
        pass
