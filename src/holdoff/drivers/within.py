"""`within`: one time limit for all the retries inside it."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from datetime import timedelta

from holdoff import clock
from holdoff.core import values
from holdoff.engine.execution import Execution

RULE = "within"


class Limit:
    """The time limit of one `with within(...)` block."""

    __slots__ = ("began", "is_open", "seconds")

    def __init__(self, began: float, seconds: float) -> None:
        self.began, self.seconds, self.is_open = began, seconds, True

    @property
    def end(self) -> float:
        return self.began + self.seconds

    @property
    def left(self) -> float:
        return max(0.0, self.end - clock.current.now())


# The limits of the blocks around the running code. Short cuts look here themselves, and are not taken if there is any.
limits: ContextVar[tuple[Limit, ...]] = ContextVar("holdoff_within", default=())


def in_force() -> Limit | None:
    """The limit that ends first."""
    return min(_not_lapsed(), key=lambda limit: limit.end, default=None) if limits.get() else None


def _not_lapsed() -> list[Limit]:
    """The limits whose block is still open, or whose time has not run out.

    A task keeps a copy of its maker's context. One that outlives both a block and its time is limited no more.
    """
    return [limit for limit in limits.get() if limit.is_open or limit.left]


def apply_to(execution: Execution) -> bool:
    """Hold an execution to the limit that is in force here, for the rest of its life. False if there is none."""
    if (limit := in_force()) is not None:
        execution.limit_to(limit.seconds, limit.began, RULE)
    return limit is not None


class WithinBlock:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._limit: Limit | None = None

    def __enter__(self) -> None:
        if self._limit is not None:
            raise RuntimeError("this limit is already in use; call within() for each `with` block")
        if self._seconds is not None:
            self._limit = Limit(clock.current.now(), self._seconds)
            limits.set((*_not_lapsed(), self._limit))

    def __exit__(self, *error: object) -> None:
        limit, self._limit = self._limit, None
        if limit is not None:
            limit.is_open = False
            limits.set(tuple(other for other in limits.get() if other is not limit))  # generators end in any order


def within(limit: values.Duration | None) -> AbstractContextManager[None]:
    """Give all the retries inside a `with` block one time limit, however deeply they are nested.

    No retry starts and no wait lasts past it: the work gives up by rule `within`. It caps `attempt.timeout` and the
    time-outs of the gRPC and httpx adapters, but does not interrupt other code. Of nested limits the earliest holds.
    None adds no limit, and a negative number is one that has run out.
    """
    if isinstance(limit, timedelta):
        limit = limit.total_seconds()
    if isinstance(limit, int | float) and limit < 0:
        limit = 0
    return WithinBlock(values.named("within", values.optional_duration)(limit))
