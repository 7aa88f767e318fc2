"""`retry`: a policy around a function, sync or async."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import attrs

from holdoff import clock
from holdoff.core import outcome
from holdoff.core.backoff import Backoff
from holdoff.core.classify import Classify, Patterns
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource
from holdoff.core.state import State
from holdoff.drivers.arguments import refuse_async_limiter, refuse_awaitable, source_of
from holdoff.drivers.run import Hook, Options, Run

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]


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
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorate a function, or anything that returns an awaitable, so that it is retried under a policy.

    The short form, `retry(on=ConnectionError, retries=5)`, makes a policy with that total (3 if not given) and
    the default backoff. On giving up, the caller gets the function's own last exception or value.

    `read_result(value)` says whether a returned value is a failure: a `Failure`, True, or else None or False.
    `recover(error)` gives the value for a failure classed `success`. The hooks get the error or value, and the
    `Decision`. `group` gets the call's arguments, and names its group for a concurrency limit.
    """
    if callable(policy):
        raise TypeError("say what to retry: @retry(policy), or @retry(on=ConnectionError)")
    if policy is not None and (on is not None or retries is not None):
        raise TypeError("give either a policy, or on= and retries=")
    if policy is None and on is None and read_result is None:
        raise TypeError("say what to retry: give a policy, or on=")
    if inspect.iscoroutinefunction(read_result):
        raise TypeError("read_result cannot be async; read what it needs inside the function")
    if policy is None:
        from holdoff.rules.limits import TotalLimit  # as little as possible is imported up front

        total = TotalLimit(3 if retries is None else retries)
        policy = Policy(Classify(transient=() if on is None else on), total, Backoff())
    source, options = source_of(policy), Options(on_retry, on_give_up, recover, read_result)

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise TypeError(f"{type(function).__name__} is not callable; give retry the function, not its result")
        if _is(function, inspect.isgeneratorfunction) or _is(function, inspect.isasyncgenfunction):
            raise TypeError("retry cannot see the errors of a generator function; use holdoff.stream")
        named = attrs.evolve(options, subject=getattr(function, "__qualname__", None))
        wrap = _wrap_async if _is_async(function) else _wrap_sync
        # A callable object's attributes are its own state, and are not copied.
        updated = ("__dict__",) if inspect.isroutine(function) else ()
        return functools.update_wrapper(wrap(function, source, named, group), function, updated=updated)

    return decorate


def call(run: Run, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Drive a run to its end. If the function turns out to return awaitables, this returns one too."""
    while run.begin():
        try:
            value = function(*args, **kwargs)
        except BaseException as error:
            run.raised(error)
        else:
            if hasattr(value, "__await__") and inspect.isawaitable(value):
                return _take_over(run, value, function, args, kwargs)
            run.returned(value)
    result = run.result()
    if run.recovers:
        refuse_awaitable(result)
    return result


async def call_async(run: Run, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    while await run.begin_async():
        if run.watchdog is not None:
            run.watchdog.watch()
        try:
            value = await function(*args, **kwargs)
        except BaseException as error:
            run.raised(error)
        else:
            run.returned(value)
    result = run.result()
    return await result if run.recovers and inspect.isawaitable(result) else result


async def _take_over(
    run: Run, pending: Awaitable[Any], function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Finish as async a run whose current attempt began as sync."""
    run.start_watchdog().watch()
    try:
        value = await pending
    except BaseException as error:
        run.raised(error)
    else:
        run.returned(value)
    return await call_async(run, function, args, kwargs)


def _wrap_async(function: Function, source: PolicySource, options: Options, group: Function | None) -> Function:
    async def retrying(*args: Any, **kwargs: Any) -> Any:
        run = Run(source, options, group(*args, **kwargs) if group else None)
        return await call_async(run, function, args, kwargs)

    policy = source.current
    if not _may_start_bare(source, options) or policy.attempt_timeout or policy.progress_timeout:
        return retrying
    timed = policy._has_deadline

    async def retrying_on_failure(*args: Any, **kwargs: Any) -> Any:
        began, marks = clock.current.now() if timed else None, outcome.marks
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            first = error
        run = _after_bare_start(source, options, began, marks)
        run.raised(first)
        del first
        return await call_async(run, function, args, kwargs)

    return retrying_on_failure


def _wrap_sync(function: Function, source: PolicySource, options: Options, group: Function | None) -> Function:
    refuse_async_limiter(source.current)
    bare, timed = _may_start_bare(source, options), source.current._has_deadline
    plain_type: type | None = None  # of the last result that was not awaitable
    as_async: Function | None = None  # once one was

    def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal plain_type
        if not bare:
            if as_async is not None:
                return as_async(*args, **kwargs)
            run = Run(source, options, group(*args, **kwargs) if group else None)
            drive = _look_before_blocking if plain_type is None and _would_block_a_loop(run) else call
            plain_type = type(value := noting_async(drive(run, function, args, kwargs)))
            return value
        began, marks = clock.current.now() if timed else None, outcome.marks
        try:
            value = function(*args, **kwargs)
        except Exception as error:
            first = error
        else:
            if type(value) is plain_type:
                return value
            if not inspect.isawaitable(value):
                plain_type = type(value)
                return value
            return noting_async(
                _take_over(_after_bare_start(source, options, began, marks), value, function, args, kwargs)
            )
        run = _after_bare_start(source, options, began, marks)
        run.raised(first)
        del first
        return noting_async(call(run, function, args, kwargs))

    def noting_async(result: Any) -> Any:
        nonlocal as_async, bare
        if inspect.iscoroutine(result):
            as_async, bare = _wrap_async(function, source, options, group), False
        return result

    return retrying


def _would_block_a_loop(run: Run) -> bool:
    asyncio = sys.modules.get("asyncio")
    if not (run.policy.gates and asyncio and asyncio._get_running_loop()):
        return False
    from holdoff.drivers.passage import Passage

    return Passage(run.policy, run.group).might_wait()


def _look_before_blocking(run: Run, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A plain function's first call, where waiting at a gate would block an event loop.

    It is most likely a lambda around a coroutine, and only calling it can tell. A coroutine has not started yet, so
    it still passes the gates. Anything else has gone ahead of them, this once.
    """
    run.marks = outcome.marks
    try:
        value = function(*args, **kwargs)
    except Exception as error:
        run.number = 1
        run.raised(error)
    else:
        if inspect.isawaitable(value):
            return _await_first(run, [value], lambda: function(*args, **kwargs))
        run.number = 1
        run.returned(value)
    if limiter := run.policy.gates.get("limiter"):
        limiter.acquire_sync()  # late, so that the rate still holds
    return call(run, function, args, kwargs)


async def _await_first(run: Run, made: list[Awaitable[Any]], make: Function) -> Any:
    try:
        return await call_async(run, lambda: made.pop() if made else make(), (), {})
    finally:
        if made and inspect.iscoroutine(made[0]):  # a gate refused it, or the caller gave up waiting
            made[0].close()


def _may_start_bare(source: PolicySource, options: Options) -> bool:
    """Whether a first attempt needs nothing from the policy, so that a success can skip it altogether."""
    return isinstance(source, Policy) and not source.gates and options.read_result is None


def _after_bare_start(source: PolicySource, options: Options, began: float | None, marks: int) -> Run:
    run = Run(source, options)
    run.number, run.marks = 1, marks
    if began is not None:
        run.state = State(since=began)
    return run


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
