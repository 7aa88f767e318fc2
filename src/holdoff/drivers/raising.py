"""Handing exceptions on, so that callers see what really happened."""

import contextlib
import math
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from holdoff import loops


def raise_as_it_was(error: BaseException) -> NoReturn:
    context = error.__context__
    try:
        raise error
    finally:
        # `raise` replaces the context with whatever the caller is handling. This way suits frozen exceptions too.
        BaseException.__setattr__(error, "__context__", context)
        del error, context


def keep_in_sight(error: object, fault: BaseException) -> None:
    """A fault in a hook or a predicate shows, in its traceback, the error that it was called about."""
    if isinstance(error, BaseException) and fault is not error and fault.__context__ is None:
        fault.__context__ = error


def add_note(error: object, text: str) -> None:
    """As `BaseException.add_note`, but it suits frozen exceptions, and one object that many calls raise."""
    if isinstance(error, BaseException) and (note := f"holdoff: {text}") not in getattr(error, "__notes__", ()):
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]


def hides_cancellation(error: BaseException, ambient: BaseException | None) -> bool:
    """Whether clean-up code raised this while the task was being cancelled. A retry would undo the cancel."""
    asyncio, trio = sys.modules.get("asyncio"), sys.modules.get("trio")
    context: BaseException | None = error
    seen = {id(ambient)}
    while (asyncio or trio) and context is not None and id(context) not in seen:
        if isinstance(context, TimeoutError | BaseExceptionGroup):
            return False  # these absorb their own cancels
        if asyncio and isinstance(context, asyncio.CancelledError):
            task = asyncio._get_running_loop() and asyncio.current_task()
            return bool(task and task.cancelling())
        if trio and not isinstance(context, Exception) and loops.on_trio() and isinstance(context, trio.Cancelled):
            return bool(trio.current_effective_deadline() == -math.inf)
        seen.add(id(context))
        context = context.__context__
    return False


def drop_frames(error: BaseException) -> None:
    """Take the tracebacks off an error and its causes, so that keeping it does not keep a handler's locals alive."""
    unseen: list[BaseException | None] = [error]
    while unseen:
        if (link := unseen.pop()) is not None and link.__traceback__ is not None:
            BaseException.with_traceback(link, None)
            leaves = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
            unseen += [link.__cause__, link.__context__, *leaves]


async def outlast(tasks: Iterable[Any], interrupt: BaseException | None) -> BaseException | None:
    """Wait for asyncio tasks. If this one is cancelled meanwhile, return that `interrupt`, to raise once they end."""
    asyncio, anyio = sys.modules["asyncio"], sys.modules.get("anyio")
    try:
        # anyio repeats its cancel on every pass of the loop, which would make the wait spin.
        with anyio.CancelScope(shield=True) if anyio and interrupt else contextlib.nullcontext():
            await asyncio.wait(tasks)
    except asyncio.CancelledError as error:
        return error  # type: ignore[no-any-return]
    return interrupt
