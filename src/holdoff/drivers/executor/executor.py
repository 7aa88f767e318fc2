"""`RetryExecutor`: a pool of threads in which work that waits holds no thread."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from holdoff.core import values
from holdoff.core.failure import Failure
from holdoff.core.policy import PolicySource
from holdoff.drivers.arguments import Driver, cost_under
from holdoff.drivers.executor.pool import Pool
from holdoff.drivers.executor.task import NEEDS_A_LOOP, Job, Task
from holdoff.drivers.run import Hook, Options
from holdoff.safety.inputs import Rewind, rewind_choice

P = ParamSpec("P")
R = TypeVar("R")

_numbers = itertools.count()
_DEFERS_ITS_WORK = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class RetryExecutor(Executor):
    """A `concurrent.futures.Executor` that retries each submitted call under a policy, on up to `max_workers` threads.

    A call that waits for its retry or for a gate holds no thread, and its future can be cancelled. On giving up, the
    future gets the function's own last exception or value. Each call runs with the context variables of its `submit`.

    `max_workers` is 8 if not given.
    `thread_name_prefix`, `initializer` and `initargs` are as in `ThreadPoolExecutor`. The other arguments are as in
    `retry`, except that an error in `on_retry` or `on_give_up` is logged, and changes nothing. Safe across threads.
    """

    def __init__(
        self,
        policy: PolicySource,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        read_result: Callable[[Any], Failure | bool | None] | None = None,
        recover: Callable[[Any], Any] | None = None,
        on_retry: Hook | None = None,
        on_give_up: Hook | None = None,
        expose_attempt: bool = False,
        group: Callable[..., Hashable] | None = None,
        cost: Callable[..., float] | None = None,
        settle: Callable[[Any], float | None] | None = None,
        rewind: Rewind = True,
    ) -> None:
        source = Driver("RetryExecutor", blocks=True).accept(policy)
        max_workers = values.named("max_workers", values.positive_count)(8 if max_workers is None else max_workers)
        if not isinstance(thread_name_prefix, str):
            raise TypeError(f"thread_name_prefix: expected a string, not {type(thread_name_prefix).__name__}")
        if not isinstance(initargs, Iterable):
            raise TypeError(f"initargs: expected a tuple of arguments, not {type(initargs).__name__}")
        functions = {"read_result": read_result, "recover": recover, "on_retry": on_retry, "on_give_up": on_give_up}
        functions |= {"group": group, "cost": cost, "settle": settle, "initializer": initializer}
        for name, function in functions.items():
            if function is not None:
                _check_plain(name, function)
        options = Options(on_retry, on_give_up, recover, read_result, settle, exposes=expose_attempt).checked()
        self._job = Job(source, options, rewind_choice(rewind))
        self._group_of, self._cost_of = group, cost
        name = thread_name_prefix or f"RetryExecutor-{next(_numbers)}"
        self._pool = Pool(source, max_workers, name, initializer and functools.partial(initializer, *initargs))
        weakref.finalize(self, self._pool.close)

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Schedule `fn(*args, **kwargs)`. The future stands for all of its attempts.

        `cancel()` on it succeeds at any time but during an attempt. Then it returns False, and makes that attempt the
        last.
        """
        _check_plain("submit", fn)
        job, group = self._job, None
        if self._group_of:
            hash(group := self._group_of(*args, **kwargs))  # here, where the caller sees the error
        cost = cost_under(job.source, self._cost_of(*args, **kwargs)) if self._cost_of else 1.0
        future: _Future[R] = _Future()
        future.pool, future.task = self._pool, Task(job, (fn, args, kwargs), group, cost, future)
        self._pool.add(future.task)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work. What was submitted still gets its retries, unless `cancel_futures` cancels every future.

        With `wait`, this returns once all work has ended and the threads have gone.
        """
        self._pool.close()
        if cancel_futures:
            self._pool.cancel()
        if wait:
            self._pool.join()


class _Future(Future[R]):
    """To its base class it is pending until it ends, since a future that has once been running cannot be cancelled."""

    pool: Pool
    task: Task

    def cancel(self) -> bool:
        if self.pool.has(self.task) and not self.done():
            self.pool.cancel([self.task])
        return self.task.is_cancelled and super().cancel()  # another thread's cancel may be half done

    def running(self) -> bool:
        return self.pool.is_running(self.task) and not self.done()


def _check_plain(name: str, function: Any) -> None:
    """Refuse what is not callable, or is an async or generator function.

    It reads the code's flags, since `inspect` would take longer than the rest of a `submit`.
    """
    if not callable(function):
        raise TypeError(f"{name}: expected a function, not {type(function).__name__}")
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    flags = getattr(code, "co_flags", 0)
    if isinstance(flags, int) and flags & _DEFERS_ITS_WORK:  # a mock may have anything there
        if flags & inspect.CO_COROUTINE:
            raise TypeError(f"{name}: the function is async. {NEEDS_A_LOOP}")
        raise TypeError(f"{name}: a generator function does no work when it is called; use holdoff.stream to retry one")
