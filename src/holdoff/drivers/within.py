"""`within`: one time limit for all the retries inside it."""

import contextlib
from contextvars import ContextVar, Token

from holdoff import clock
from holdoff.core import values
from holdoff.engine.execution import Execution

RULE = "within"


class Limit:
    """That of one `with` block."""

    __slots__ = ("began", "is_open", "seconds")

    def __init__(self, began: float, seconds: float) -> None:
        self.began, self.seconds, self.is_open = began, seconds, True

    @property
    def left(self) -> float:
        return max(0.0, self.began + self.seconds - clock.current.now())


latest: ContextVar[Limit | None] = ContextVar("holdoff_within", default=None)  # short cuts look at it themselves


def in_force() -> Limit | None:
    """A task keeps a copy of its maker's context. One that outlives both the block and its time is limited no more."""
    limit = latest.get()
    return limit if limit is not None and (limit.is_open or limit.left) else None


def apply_to(execution: Execution) -> bool:
    """Hold an execution to the limit that is in force here, for the rest of its life. False if there is none."""
    if (limit := in_force()) is not None:
        execution.limit_to(limit.seconds, limit.began, RULE)
    return limit is not None


class _Block:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._entered: tuple[Limit, Token[Limit | None]] | None = None

    def __enter__(self) -> None:
        if self._entered is not None:
            raise RuntimeError("this limit is already in use; call within() for each `with` block")
        if self._seconds is None:
            return
        limit = Limit(clock.current.now(), self._seconds)
        if (outer := in_force()) is not None and outer.left <= limit.seconds:
            limit = Limit(outer.began, outer.seconds)
        self._entered = limit, latest.set(limit)

    def __exit__(self, *error: object) -> None:
        if self._entered is not None:
            (limit, token), self._entered = self._entered, None
            limit.is_open = False
            with contextlib.suppress(ValueError):  # a generator can be closed in another context
                latest.reset(token)


def within(limit: values.Duration | None) -> contextlib.AbstractContextManager[None]:
    """Give all the retries inside a `with` block one time limit, however deeply they are nested.

    No retry starts and no wait lasts past it: the work gives up by rule `within`. It caps `attempt.timeout` and the
    time-outs of the gRPC and httpx adapters, but does not interrupt other code. Of nested limits the earliest holds.
    None adds no limit, and a negative number is one that has run out.
    """
    if isinstance(limit, int | float) and limit < 0:
        limit = 0
    return _Block(values.named("within", values.optional_duration)(limit))
