"""`retry` around a `@contextmanager` function. Calling one runs none of its code, so it is entering that is retried."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from holdoff.drivers.calls.functions import Function

Retrying = Callable[[Function], Function]  # gives an async or sync function that retries the one that it is given


class _Unawaited(NamedTuple):
    """Keeps an awaitable that is yielded from being taken for async work."""

    value: Any


def around_entering(function: Any, retrying: Retrying) -> Function | None:
    """A wrapper that retries entering. None unless `contextmanager` or `asynccontextmanager` made the function."""
    made = function
    while isinstance(made, functools.partial):
        made = made.func
    if inspect.isroutine(made):
        made = inspect.unwrap(made, stop=lambda each: _code_of(each) in _WRAPPERS)
    wrap = _WRAPPERS.get(_code_of(made))
    return None if wrap is None else wrap(function, retrying)


def _code_of(function: object) -> object:
    return function.__code__ if inspect.isfunction(function := getattr(function, "__func__", function)) else None


def _wrap_sync(function: Function, retrying: Retrying) -> Function:
    @contextlib.contextmanager
    def manager(*args: Any, **kwargs: Any) -> Iterator[Any]:
        def enter(*args: Any, **kwargs: Any) -> Any:
            stack.close()  # leaves the last attempt's, if `read_result` rejected its value
            value = stack.enter_context(function(*args, **kwargs))
            return _Unawaited(value) if inspect.isawaitable(value) else value

        with contextlib.ExitStack() as stack:
            value = retrying(enter)(*args, **kwargs)
            yield value.value if isinstance(value, _Unawaited) else value

    return manager


def _wrap_async(function: Function, retrying: Retrying) -> Function:
    @contextlib.asynccontextmanager
    async def manager(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async def enter(*args: Any, **kwargs: Any) -> Any:
            await stack.aclose()
            return await stack.enter_async_context(function(*args, **kwargs))

        async with contextlib.AsyncExitStack() as stack:
            yield await retrying(enter)(*args, **kwargs)

    return manager


# All the functions that one of those decorators makes have the same code.
_WRAPPERS = {
    _code_of(contextlib.contextmanager(iter)): _wrap_sync,
    _code_of(contextlib.asynccontextmanager(aiter)): _wrap_async,
}
