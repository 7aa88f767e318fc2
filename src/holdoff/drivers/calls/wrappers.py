"""The functions that `retry` puts in place of the caller's own.

They take a short cut: they ask the gates and make the first attempt with no `Run`, which is made only for a
wait or a failure. They reach shared objects through modules, since cloudpickle copies whatever else a closure names.
They pass no `**kwargs` when there are none, which saves a copy, and so pays for the look at the arguments.
"""

import inspect
from collections.abc import Awaitable
from contextlib import ExitStack, closing
from typing import Any

from holdoff import clock, marks
from holdoff.core.policy import Policy
from holdoff.drivers import hosts, within
from holdoff.drivers.arguments import refuse_async_limiter, refuse_hedge
from holdoff.drivers.calls import inputs
from holdoff.drivers.calls.functions import (
    Arguments,
    Function,
    call,
    call_async,
    call_without_blocking_a_loop,
    exposing,
    go_on_async,
)
from holdoff.drivers.calls.managers import around_entering
from holdoff.drivers.calls.run import Run
from holdoff.drivers.calls.work import Work, is_async
from holdoff.engine.admission import SUCCESS, Admission


def wrap(work: Work) -> Function:
    def entering(enter: Function) -> Function:
        return _wrap_async(enter, work) if is_async(enter) else _wrap_sync(enter, work, is_sync=True)

    if (wrapper := around_entering(work.function, entering)) is not None:
        refuse_hedge(work.source, "a context manager")
        return wrapper
    if is_async(work.function):
        work.can_hedge = True
        return _wrap_async(work.function, work)
    refuse_hedge(work.source, "a plain function", "make it `async def`, ")
    if work.options.fallback is not None and is_async(work.options.fallback):
        raise TypeError("an async fallback needs an async function; make the function `async def`")
    return _wrap_sync(work.function, work)


def _wrap_async(function: Function, work: Work) -> Function:
    source, timed, bound = work.source, work.may_have_deadline(), work.bound
    quick: Policy | None = None  # the policy, once it is known to allow the short cut

    async def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal quick
        for value in (*args, *kwargs.values(), *bound) if kwargs or bound else args:
            if type(value) not in inputs.PLAIN:
                if (given := work.inputs_of(args, kwargs)) is None:
                    break
                with closing(given):
                    return await work.in_full(function, (args, kwargs), given)
        began, last_mark, admission = clock.current.now() if timed else None, marks.latest, None
        try:
            policy: Any = source if source is quick else source.current
            if policy is not quick or within.limits.get():
                if work.watches_attempts(policy) or within.limits.get():
                    return await work.in_full(function, (args, kwargs))
                quick = policy
            if policy.gates:
                admission = Admission(policy, hosts.CALL, work.name, work.group and work.group(*args, **kwargs))
                if (answer := admission.ask()) is not None:
                    run = work.after_short_cut((args, kwargs), admission, answer, began, last_mark)
                    return await call_async(run, function, (args, kwargs))
            try:
                value = await (function(*args, **kwargs) if kwargs else function(*args))
            except Exception as error:
                first = error
            else:
                if admission is not None:
                    admission.release(SUCCESS)
                return value
            run = work.after_failure((args, kwargs), first, last_mark, admission, began)
            del first
            return await call_async(run, function, (args, kwargs))
        except BaseException:
            if admission is not None:
                admission.cancel()
            raise

    if timed or bound or source.current.gates or work.watches_attempts(source.current):
        return retrying
    return _wrap_bare_async(function, work, retrying)


def _wrap_bare_async(function: Function, work: Work, in_full: Function) -> Function:
    """For a policy that never changes, and asks nothing of a first attempt. A smaller coroutine is quicker to make."""

    async def retrying(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) not in inputs.PLAIN:
                return await in_full(*args, **kwargs)
        if within.limits.get():
            return await in_full(*args, **kwargs)
        last_mark = marks.latest
        try:
            return await (function(*args, **kwargs) if kwargs else function(*args))
        except Exception as error:
            first = error
        run = work.after_failure((args, kwargs), first, last_mark)
        del first
        return await call_async(run, function, (args, kwargs))

    return retrying


def _wrap_sync(function: Function, work: Work, is_sync: bool = False) -> Function:
    source, timed, bound = work.source, work.may_have_deadline(), work.bound
    refuse_async_limiter(source.current)
    quick: Policy | None = None  # the policy, once it is known to allow the short cut
    plain_type: type | None = object if is_sync else None  # of the last result that was not awaitable
    as_async: Function | None = None  # once one was

    def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal quick, plain_type
        for value in (*args, *kwargs.values(), *bound) if kwargs or bound else args:
            if type(value) not in inputs.PLAIN:
                if as_async is not None or (given := work.inputs_of(args, kwargs)) is None:
                    break
                with ExitStack() as stack:
                    stack.callback(given.close)
                    value = drive(work.new_run((args, kwargs), given), (args, kwargs))
                    if inspect.iscoroutine(value):
                        stack.pop_all()
                        return _using(given, value)
                    return value
        policy: Any = source if source is quick else source.current
        if policy is not quick or within.limits.get():
            if as_async is not None:
                return as_async(*args, **kwargs)
            refuse_async_limiter(policy)
            if work.needs_run or within.limits.get():
                return drive(work.new_run((args, kwargs)), (args, kwargs))
            quick = policy
        began, last_mark, admission = clock.current.now() if timed else None, marks.latest, None
        try:
            if policy.gates:
                admission = Admission(policy, hosts.CALL, work.name, work.group and work.group(*args, **kwargs))
                if (answer := admission.ask()) is not None:
                    return drive(
                        work.after_short_cut((args, kwargs), admission, answer, began, last_mark), (args, kwargs)
                    )
            try:
                value = function(*args, **kwargs) if kwargs else function(*args)
            except Exception as error:
                first = error
            else:
                if type(value) is not plain_type:
                    if inspect.isawaitable(value):
                        run = work.after_short_cut((args, kwargs), admission, None, began, last_mark)
                        return noting(go_on_async(run, value, function, (args, kwargs)))
                    plain_type = type(value)
                if admission is not None:
                    admission.release(SUCCESS)
                return value
            run = work.after_failure((args, kwargs), first, last_mark, admission, began)
            del first
            return noting(call(run, function, (args, kwargs)))
        except BaseException:
            if admission is not None:
                admission.cancel()
            raise

    def drive(run: Run, arguments: Arguments) -> Any:
        how = call if plain_type else call_without_blocking_a_loop
        if not run.options.exposes:
            return noting(how(run, function, arguments))
        with exposing(run):
            return noting(how(run, function, arguments))

    def noting(result: Any) -> Any:
        """Learn from a result whether the function is sync."""
        nonlocal as_async, quick, plain_type
        if type(result) is plain_type:
            return result
        if inspect.iscoroutine(result):
            as_async, quick = _wrap_async(function, work), None
        elif not hasattr(result, "__await__"):
            plain_type = type(result)
        return result

    return retrying


async def _using(given: inputs.Inputs, rest: Awaitable[Any]) -> Any:
    with closing(given):
        return await rest
