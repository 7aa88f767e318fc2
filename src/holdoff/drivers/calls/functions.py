"""Driving a function through a run. A plain function may turn out to return an awaitable, and is then async."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from holdoff import clock, loops, marks
from holdoff.drivers import within
from holdoff.drivers.arguments import refuse_awaitable
from holdoff.drivers.calls.run import Run
from holdoff.gates.protocol import Refusal, Wait

if TYPE_CHECKING:
    import asyncio

_BRIEF_SECONDS = 1.0

Function = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

exposed: ContextVar[Run | None] = ContextVar("holdoff_run", default=None)  # for `current_attempt`


@contextlib.contextmanager
def exposing(run: Run) -> Iterator[None]:
    token = exposed.set(run)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # a coroutine can be closed in another context
            exposed.reset(token)


def call(run: Run, function: Function, arguments: Arguments, is_sync: bool = False) -> Any:
    """Drive a run to its end. If the function returns an awaitable, this returns a coroutine that does the rest."""
    args, kwargs = arguments
    try:
        while run.begin():
            try:
                value = function(*args, **kwargs)
            except BaseException as error:
                run.raised(error)
            else:
                if hasattr(value, "__await__") and inspect.isawaitable(value) and not is_sync:
                    return go_on_async(run, value, function, arguments)
                run.returned(value)
    except BaseException:
        run.close()
        raise
    result = run.result()
    if run.has_stand_in:
        refuse_awaitable(result)
    return result


async def call_async(run: Run, function: Function, arguments: Arguments) -> Any:
    if run.options.exposes and exposed.get() is not run:
        with exposing(run):
            return await call_async(run, function, arguments)
    args, kwargs = arguments
    try:
        while await run.begin_async():
            if run.watchdog is not None:
                run.watchdog.watch()
            try:
                value = await function(*args, **kwargs)
            except BaseException as error:
                run.raised(error)
            else:
                run.returned(value)
    except BaseException:
        run.close()
        raise
    result = run.result()
    if run.has_stand_in and inspect.isawaitable(result):
        return await result
    return result


def go_on_async(run: Run, made: Awaitable[Any], function: Function, arguments: Arguments) -> Coroutine[Any, Any, Any]:
    """Finish a run whose current attempt has returned an awaitable. What this returns may never be awaited."""
    if not hasattr(made, "add_done_callback"):  # it does nothing until it is awaited, and passes the gates then
        run.postpone()
        return _start_with(run, [made], function, arguments)
    awaited = False

    async def follow() -> Any:
        nonlocal awaited
        awaited = True
        try:
            run.start_watchdog().watch()
            try:
                value = await made
            except BaseException as error:
                run.raised(error)
            else:
                run.returned(value)
        except BaseException:
            run.close()
            raise
        return await call_async(run, function, arguments)

    if run.admission is not None:
        made.add_done_callback(lambda _: None if awaited else run.close())
    return follow()


def call_without_blocking_a_loop(run: Run, function: Function, arguments: Arguments) -> Any:
    """As `call`, for a plain function that has never yet returned, and so may be a lambda around a coroutine.

    Such a function must not block an event loop at a gate, and only calling it can tell. So it is called first, with
    any tasks that it makes held back. If it was sync after all, it has gone ahead, and takes its turn afterwards.
    """
    if not (run.policy.gates and (loop := loops.running()[0])):
        return call(run, function, arguments)
    try:
        if not _must_look_first(run):
            return call(run, function, arguments)
        run.last_mark, error = marks.latest, None
        with _holding_new_tasks(loop) as (go, tasks):
            try:
                value = function(*arguments[0], **arguments[1])
            except Exception as raised:
                value, error = None, raised
        if inspect.isawaitable(value):
            run.cancel()  # it may never be awaited
            return _start_with(run, [value], function, arguments, go, tasks)
        go.set()
        run.catch_up()
        run.returned(value) if error is None else run.raised(error)
    except BaseException:
        run.close()
        raise
    return call(run, function, arguments)


def _must_look_first(run: Run) -> bool:
    """Whether the first attempt has to wait for a slot or a token, and so could take its turn afterwards.

    No such amends can be made for going through a gate that is shut. So that ends the run, unless the wait is brief.
    """
    within.apply_to(run)
    step = run.next(clock.current.now())
    if not isinstance(step, Wait):
        if run.decision is None:
            run.postpone()
        return False
    assert run.admission is not None
    if not (step.in_line and run.admission.waits_for_a_turn):
        if step.seconds > _BRIEF_SECONDS:
            run.refuse("closed", "; to wait for it on an event loop, make the function `async def`")
        return False
    if isinstance(answer := run.admission.ask_ahead(0.0), Refusal):
        run.refuse(answer.reason)
    return run.decision is None


async def _start_with(
    run: Run,
    made: list[Awaitable[Any]],
    function: Function,
    arguments: Arguments,
    go: "asyncio.Event | None" = None,
    held: "list[asyncio.Future[Any]] | None" = None,
) -> Any:
    """Drive a run whose next attempt is an awaitable that has been made, but has not begun."""

    def attempt(*args: Any, **kwargs: Any) -> Any:
        if made and go is not None:
            go.set()
        return made.pop() if made else function(*args, **kwargs)

    if held and go is not None and _is_grpc_call(made[0]):  # its time-out is already running, so it is made anew
        made.pop().cancel()  # type: ignore[attr-defined]
        go.set()
    try:
        return await call_async(run, attempt, arguments)
    finally:
        if made:  # a gate refused it, or the caller gave up waiting
            for task in held or ():
                task.cancel()
            if inspect.iscoroutine(made[0]):
                made[0].close()


@contextlib.contextmanager
def _holding_new_tasks(
    loop: "asyncio.AbstractEventLoop",
) -> "Iterator[tuple[asyncio.Event, list[asyncio.Future[Any]]]]":
    """The tasks that are made inside, and the event that lets them begin."""
    import asyncio

    go, tasks, usual = asyncio.Event(), list[asyncio.Future[Any]](), loop.get_task_factory()
    if loops.on_trio():  # whose tasks cannot be awaited, and so are never the attempt
        yield go, tasks
        return

    async def when_allowed(work: Coroutine[Any, Any, Any]) -> Any:
        await go.wait()
        return await work

    def make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Future[Any]:
        held = when_allowed(work)
        tasks.append(usual(loop, held, **options) if usual else asyncio.Task(held, loop=loop, **options))
        tasks[-1].add_done_callback(lambda _: work.close())  # if it never began
        return tasks[-1]

    loop.set_task_factory(make_task)
    try:
        yield go, tasks
    except BaseException:
        go.set()
        raise
    finally:
        loop.set_task_factory(usual)


def _is_grpc_call(made: object) -> bool:
    return any(cls.__module__.startswith("grpc.aio") for cls in type(made).__mro__)
