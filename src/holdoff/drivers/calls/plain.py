"""Plain functions, whose call may only prepare the work.

What such a function returns is its result, unless that is an awaitable, or a context manager that is good for nothing
but entering. Then the work is deferred, and it is the awaiting or the entering that is retried.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from types import GeneratorType
from typing import Any, cast

from holdoff import loops
from holdoff.drivers.calls.work import UNFINISHED, Bare, Work, drive, drive_async
from holdoff.drivers.run import Args, Function, Kwargs, Run
from holdoff.engine.execution import START
from holdoff.gates.protocol import Wait
from holdoff.safety.inputs import Inputs

_RESULTS: set[type] = set()  # classes whose objects are known to be results
_MOST_RESULTS = 4096
_BRIEF_SECONDS = 1.0


class Deferred:
    """One call whose work is deferred. `made` is what the function has already returned for its next attempt."""

    def __init__(self, work: Work, function: Function, args: Args, kwargs: Kwargs) -> None:
        self._work, self._function, self.args, self.kwargs = work, function, args, kwargs
        self.run: Run | None = None
        self.made: list[Any] = []

    def start(self) -> Run:
        given, run, self.run = (self._function, self.args, self.kwargs), self.run, None
        return run or self._work.new_run(*given, Work.inputs_of(self._work, *given), None)

    def start_entering(self, enter: Callable[[Callable[[], Any]], Any]) -> Run:
        """A failover's manager is entered as the function's is."""
        run: Any = self.start()
        if self._work.failover is not None:
            run.failover = functools.partial(enter, run.failover)
        return cast(Run, run)

    def make(self) -> Any:
        return self.made.pop() if self.made else self._function(*self.args, **self.kwargs)


Deferring = Callable[[Deferred], Any]  # gives the caller an awaitable or a context manager


async def awaited(call: Deferred) -> Any:
    try:
        return await drive_async(call.start(), call.make, (), {})
    finally:
        if call.made and inspect.iscoroutine(call.made[0]):  # a gate refused it, or the caller gave up waiting
            call.made[0].close()


@contextlib.contextmanager
def entered(call: Deferred) -> Iterator[Any]:
    def enter(make: Callable[[], Any] = call.make) -> Any:
        stack.close()  # leaves the last attempt's manager, if `read_result` rejected its value
        return stack.enter_context(make())

    with contextlib.ExitStack() as stack:
        yield drive(call.start_entering(enter), enter, (), {})


@contextlib.asynccontextmanager
async def entered_async(call: Deferred) -> AsyncIterator[Any]:
    async def enter(make: Callable[[], Any] = call.make) -> Any:
        await stack.aclose()
        return await stack.enter_async_context(make())

    async with contextlib.AsyncExitStack() as stack:
        yield await drive_async(call.start_entering(enter), enter, (), {})


class AwaitedOrEntered(Coroutine[Any, Any, Any]):
    """For work that takes either `await` or `async with`, as a request of aiohttp does."""

    def __init__(self, call: Deferred) -> None:
        self._call, self._awaited = call, awaited(call)

    def __await__(self) -> Generator[Any, None, Any]:
        return self._awaited.__await__()

    def send(self, value: Any) -> Any:
        return self._awaited.send(value)

    def throw(self, *error: Any) -> Any:
        return self._awaited.throw(*error)

    def close(self) -> None:
        self._awaited.close()

    async def __aenter__(self) -> Any:
        self.close()
        self._manager = entered_async(self._call)
        return await self._manager.__aenter__()

    async def __aexit__(self, *error: Any) -> Any:
        return await self._manager.__aexit__(*error)


def deferring_for(value: Any) -> Deferring | None:
    """How to go on from what a plain function has returned. None if that is its result."""
    if (cls := type(value)) in _RESULTS:
        return None
    if inspect.isawaitable(value):
        return AwaitedOrEntered if hasattr(cls, "__aenter__") else awaited
    if hasattr(cls, "__enter__") != hasattr(cls, "__aenter__") and _has_no_other_use(value):
        return entered if hasattr(cls, "__enter__") else entered_async
    if cls is not GeneratorType and len(_RESULTS) < _MOST_RESULTS:  # some generators are awaitable
        _RESULTS.add(cls)
    return None


def _has_no_other_use(manager: object) -> bool:
    is_from_generator = isinstance(manager, contextlib._GeneratorContextManagerBase)
    return is_from_generator or all(name.startswith("_") for name in dir(manager))


def deferring_of(function: Any) -> Deferring | None:
    """For a function that `contextmanager` or `asynccontextmanager` has made, which need not be called to tell."""
    made = inspect.unwrap(underlying(function), stop=lambda each: _code_of(each) in _MANAGERS)
    return _MANAGERS.get(_code_of(made))


def underlying(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function.__func__ if inspect.ismethod(function) else function


def _code_of(function: object) -> object:
    return function.__code__ if inspect.isfunction(function) else None


# All the functions that one of those decorators makes share their code.
_MANAGERS: dict[object, Deferring] = {
    _code_of(contextlib.contextmanager(iter)): entered,
    _code_of(contextlib.asynccontextmanager(aiter)): entered_async,
}


class PlainWork(Work):
    """Calls of a plain function. They wait as sync code does, by blocking."""

    def is_result(self, value: Any) -> bool:
        return type(value) in _RESULTS or deferring_for(value) is None

    def in_full(self, function: Function, args: Args, kwargs: Kwargs, given: Inputs | None, first: Bare | None) -> Any:
        return self.go_on(self.new_run(function, args, kwargs, given, first), function, args, kwargs, first)

    def go_on(self, run: Run, function: Function, args: Args, kwargs: Kwargs, first: Bare | None) -> Any:
        if first is not None and not first.raised:
            made = first.take()
        elif (result := drive(run, function, args, kwargs, self.is_result)) is not UNFINISHED:
            return result
        else:
            made, run.last = run.last, None
        call = Deferred(self, function, args, kwargs)
        call.run, call.made = run, [made]
        return self.defer(call, run, function, made)

    def defer(self, call: Deferred, run: Run, function: Function, made: Any) -> Any:
        """What the caller gets in place of `made`. It may never await or enter that."""
        deferring = deferring_for(made)
        assert deferring is not None
        run.is_resuming = hasattr(made, "add_done_callback")
        if run.is_resuming:  # a task or a gRPC call is under way, so it keeps what the gates gave it
            made.add_done_callback(lambda _: run.cancel() if call.run else None)
        else:
            run.scope.close()
            run.postpone()
        return deferring(call)


class DecoratedWork(PlainWork):
    """Calls of one plain function. Once it has returned an awaitable, it is called only when that is awaited."""

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self._deferring: Deferring | None = None
        self._is_sync = False

    def defer_from_now_on(self, deferring: Deferring | None) -> None:
        self._deferring, self.needs_run = deferring, True

    def inputs_of(self, function: Function, args: Args, kwargs: Kwargs) -> Inputs | None:
        return None if self._deferring else super().inputs_of(function, args, kwargs)

    def in_full(self, function: Function, args: Args, kwargs: Kwargs, given: Inputs | None, first: Bare | None) -> Any:
        if self._deferring and not (first or given):
            return self._deferring(Deferred(self, function, args, kwargs))
        run = self.new_run(function, args, kwargs, given, first)
        if self._is_sync or not run.policy.gates:
            return self.go_on(run, function, args, kwargs, first)
        try:
            if first is None and loops.running()[0] and (deferring := self._spare_the_loop(run, function)):
                run.close()
                return deferring(Deferred(self, function, args, kwargs))
        except BaseException:
            run.close()
            raise
        result = self.go_on(run, function, args, kwargs, first)
        if self._deferring is None and run.decision is not None and run.number:
            self._is_sync = True
            _remember(function, None)
        return result

    def defer(self, call: Deferred, run: Run, function: Function, made: Any) -> Any:
        _remember(function, deferring := deferring_for(made))
        if inspect.isawaitable(made):
            self.defer_from_now_on(deferring)
        return super().defer(call, run, function, made)

    def _spare_the_loop(self, run: Run, function: Function) -> Deferring | None:
        """Take a first call through the gates without blocking the loop for long. If it is to be deferred, say how."""
        while isinstance(step := run.step(), Wait):
            with contextlib.suppress(KeyError, TypeError):
                return _deferrings[_identity(function)]
            assert run.admission is not None
            is_brief = step.seconds <= _BRIEF_SECONDS
            if is_brief or step.pending:
                run.wait_at_gate(step, blocking=True, at_most=_BRIEF_SECONDS)
            if not (is_brief or run.admission.request.woken):
                run.refuse("closed", "; to wait for it on an event loop, make the function `async def`")
        run.is_resuming = step is START
        return None


# For functions that are decorated afresh for each call: how their calls were deferred. None once any was not.
_deferrings: "weakref.WeakKeyDictionary[Any, Deferring | None]" = weakref.WeakKeyDictionary()


def _remember(function: Function, deferring: Deferring | None) -> None:
    with contextlib.suppress(TypeError):  # it has no weak references
        if _deferrings.setdefault(key := _identity(function), deferring) is not deferring:
            _deferrings[key] = None


def _identity(function: Function) -> object:
    """What stays the same when a function is bound afresh, or a lambda is made again at one place."""
    function = underlying(function)
    return function.__code__ if getattr(function, "__name__", "") == "<lambda>" else function
