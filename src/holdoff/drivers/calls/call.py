"""`call` and `acall`: one call, under a policy that is known only at run time.

Like `retry`'s wrappers, they make the first attempt with no `Run` if the policy asks nothing of it.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import closing, nullcontext
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NoReturn, ParamSpec, TypeVar

from holdoff import marks
from holdoff.core.policy import Policy, PolicySource, plan_of
from holdoff.drivers import within
from holdoff.drivers.arguments import refuse_async_limiter, refuse_hedge, source_of
from holdoff.drivers.calls import functions
from holdoff.drivers.calls.functions import Arguments, Function
from holdoff.drivers.calls.inputs import PLAIN, carries_nothing
from holdoff.drivers.calls.run import Options
from holdoff.drivers.calls.work import Work, check_function, is_async

P = ParamSpec("P")
R = TypeVar("R")

_NO_OPTIONS = Options()
_NOT_AWAITABLE = object()
_GENERATORS: set[type] = {GeneratorType, AsyncGeneratorType}
_latest_bare: object = object()  # most programs give the same policy again, and this is quicker than to ask it


def call(policy: PolicySource, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a sync function under a policy, and return its result or raise its last error.

    Every keyword goes to the function. For hooks, `fallback` and the other options, or a context manager, use `retry`.
    """
    if (policy is not _latest_bare and not _is_bare(policy)) or not carries_nothing(function) or within.limits.get():
        return _call(policy, function, (args, kwargs))
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in PLAIN:
            return _call(policy, function, (args, kwargs))
    last_mark = marks.latest
    try:
        result = function(*args, **kwargs) if kwargs else function(*args)  # type: ignore[call-arg]
    except Exception as error:
        failed = [(error, last_mark)]
    else:
        if type(result) in _GENERATORS or hasattr(result, "__await__"):
            _check_result(function, result)
        return result
    return _call(policy, function, (args, kwargs), failed)


async def acall(policy: PolicySource, function: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """As `call`, for anything that returns an awaitable: an async function, a lambda or a gRPC stub's method."""
    if (policy is not _latest_bare and not _is_bare(policy)) or not carries_nothing(function) or within.limits.get():
        return await _acall(policy, function, (args, kwargs))
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) not in PLAIN:
            return await _acall(policy, function, (args, kwargs))
    last_mark = marks.latest
    try:
        made = function(*args, **kwargs) if kwargs else function(*args)  # type: ignore[call-arg]
        if type(made) is CoroutineType or inspect.isawaitable(made):
            return await made
    except Exception as error:
        failed = [(error, last_mark)]
    else:
        _refuse_sync(function)
    return await _acall(policy, function, (args, kwargs), failed)


# The short cut's error, and `marks.latest` before it. It is taken out, so that no frame of its traceback holds it.
Failed = list[tuple[Exception, int]] | None


def _call(policy: PolicySource, function: Callable[..., R], arguments: Arguments, failed: Failed = None) -> R:
    work = _work(policy, function)
    if is_async(function):
        _refuse_async(function)
    refuse_hedge(work.source, "`call`", "use `acall`, ")
    refuse_async_limiter(work.source.current)
    with closing(given) if (given := work.inputs_of(*arguments)) else nullcontext():
        run = work.after_failure(arguments, *failed.pop()) if failed else work.new_run(arguments, given)
        result: R = functions.call(run, function, arguments, is_sync=True)
    _check_result(function, result)
    return result


async def _acall(
    policy: PolicySource, function: Callable[..., Awaitable[R]], arguments: Arguments, failed: Failed = None
) -> R:
    async def attempt(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        return await made if inspect.isawaitable(made) else _NOT_AWAITABLE  # an error from here might be retried

    work = _work(policy, function)
    work.can_hedge = True
    if failed:
        result: R = await functions.call_async(work.after_failure(arguments, *failed.pop()), attempt, arguments)
    else:
        with closing(given) if (given := work.inputs_of(*arguments)) else nullcontext():
            result = await work.in_full(attempt, arguments, given)
    return _refuse_sync(function) if result is _NOT_AWAITABLE else result


def _is_bare(policy: PolicySource) -> bool:
    global _latest_bare
    if type(policy) is not Policy or not plan_of(policy).is_bare:
        return False
    _latest_bare = policy
    return True


def _work(policy: PolicySource, function: Function) -> Work:
    if callable(policy) and not hasattr(policy, "current"):
        raise TypeError("give the policy first, and then the function")
    source = source_of(policy)
    check_function(function, "call")
    return Work(source, _NO_OPTIONS, function)


def _check_result(function: Function, result: object) -> None:
    if type(result) in _GENERATORS:
        check_function(function, "call")
    elif inspect.isawaitable(result):
        if isinstance(result, CoroutineType):
            result.close()  # or it would warn that it was never awaited
        _refuse_async(function)


def _refuse_async(function: Function) -> NoReturn:
    raise TypeError(f"{_name(function)} is async; use `await holdoff.acall(...)`")


def _refuse_sync(function: Function) -> NoReturn:
    check_function(function, "call")
    raise TypeError(f"{_name(function)} returned nothing to await; for a sync function use holdoff.call")


def _name(function: Function) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
