"""What drivers need of a rate limiter, and aiolimiter's `AsyncLimiter` made to fit."""

from collections.abc import Awaitable
from typing import Any, ClassVar

import attrs

from holdoff.core.gate import AsyncLimiter, Gate
from holdoff.core.policy import Policy


class _Ready:
    __await__: Any = ().__iter__


READY: Awaitable[None] = _Ready()


@attrs.define(eq=False)
class Limiter(Gate):
    """Hands out tokens at a rate. Works in `with` and `async with`."""

    role: ClassVar[str] = "limiter"

    async def acquire(self, n: float = 1) -> None:
        """Wait for `n` tokens."""
        raise NotImplementedError

    def acquire_sync(self, n: float = 1) -> None:
        """Block the thread until it has `n` tokens."""
        raise NotImplementedError

    def _acquire_by(self, limit: float) -> bool:
        """As `acquire_sync`, but False, with no token taken, if the clock reaches `limit` first."""
        self.acquire_sync()
        return True

    def _grab(self) -> bool:
        """Take a token if that needs no waiting and no I/O. Only ever a short cut."""
        return False

    def _has_free(self) -> bool:
        """Whether `_grab` would succeed."""
        return False

    async def _poll(self) -> float:
        """Take a token and return 0 if one is free. Otherwise take none, and say how long until there is one."""
        raise NotImplementedError

    def _interval(self) -> float:
        """Seconds from one token to the next."""
        raise NotImplementedError

    def __enter__(self) -> None:
        self.acquire_sync()

    def __exit__(self, *error: object) -> None:
        pass

    # Not coroutines: making two of them would cost as much as taking a free token.
    def __aenter__(self) -> Awaitable[None]:
        return self.acquire()

    def __aexit__(self, kind: object, error: object, traceback: object) -> Awaitable[None]:
        return READY


@attrs.define(eq=False)
class _Aiolimiter(Limiter):
    inner: AsyncLimiter

    async def acquire(self, n: float = 1) -> None:
        await self.inner.acquire(n)

    def acquire_sync(self, n: float = 1) -> None:
        raise TypeError("an AsyncLimiter works only in async code")  # a reload can bring one to a sync driver

    async def _poll(self) -> float:
        if not self.inner.has_capacity():
            return self._interval()
        await self.inner.acquire()
        return 0.0

    def _interval(self) -> float:
        return self.inner.time_period / self.inner.max_rate


def limiter_of(policy: Policy) -> Limiter | None:
    limiter = policy.gates.get("limiter")
    return limiter if limiter is None or isinstance(limiter, Limiter) else _Aiolimiter(limiter)
