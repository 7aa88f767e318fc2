"""A token bucket on the server. One round trip reserves a token, and says how long to sleep before using it."""

import bisect
import math
from collections.abc import Iterator
from typing import ClassVar, Self

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.gates.bucket import BURST_DOC, RATE_DOC, TokenBucket, burst_size
from holdoff.gates.limiter import Limiter
from holdoff.gates.shared import scripts
from holdoff.gates.shared.gate import SharedGate

_ON_CREDIT = 1


def fallback_rate(value: float | str | None) -> float | None:
    return None if value is None else values.positive_rate(value)


@attrs.define(eq=False, slots=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class SharedTokenBucket(SharedGate, Limiter):
    """Allows `rate` tokens a second and `burst` at once, over all processes that have its `url` and `name`.

    While the server is lost, each process allows itself `fallback`. Safe across threads, loops and forks.
    """

    _sort: ClassVar[str] = "limiter"
    _script: ClassVar[str] = scripts.BUCKET

    rate: float = attrs.field(converter=values.positive_rate, metadata={"doc": RATE_DOC})
    burst: float = attrs.field(default=1, converter=burst_size, metadata={"doc": BURST_DOC})
    fallback: float | None = attrs.field(
        default=None,
        kw_only=True,
        converter=fallback_rate,
        metadata={"doc": "Each process's own rate while the server is lost. The default is the whole rate."},
    )

    _own: TokenBucket = attrs.field(init=False, repr=False)
    # The times and tokens that cancelled waiters had reserved, soonest first. They go to the next callers.
    # Otherwise callers who time out would run up a debt that nobody could wait out.
    _spare: list[tuple[float, float]] = attrs.field(init=False, repr=False)

    async def acquire(self, n: float = 1) -> None:
        wait = self._claim_spare(n) or await self._link.call_async(n, _ON_CREDIT)
        if wait is None:
            for part in self._own_parts(n):
                await self._own.acquire(part)
            wait = await self._link.call_async(n, _ON_CREDIT)  # if the server is back by now, its limit holds
        if wait:
            from asyncio import CancelledError

            due = clock.current.now() + wait
            try:
                await clock.current.sleep_async(wait)
            except CancelledError:
                self._leave_spare(due, n)
                raise

    def acquire_sync(self, n: float = 1) -> None:
        self._acquire_by(math.inf, n)

    def _acquire_by(self, limit: float, n: float = 1) -> bool:
        wait = self._claim_spare(n) or self._link.call(n, _ON_CREDIT)
        if wait is None:
            if not all(self._own._acquire_by(limit, part) for part in self._own_parts(n)):
                return False
            wait = self._link.call(n, _ON_CREDIT)
        if not wait:
            return True
        now = clock.current.now()
        if too_late := now + wait > limit:
            self._leave_spare(now + wait, n)
        clock.current.sleep(max(0.0, limit - now) if too_late else wait)
        return not too_late

    async def _poll(self) -> float:
        wait = await self._link.call_async(1)
        return await self._own._poll() if wait is None else wait

    def _interval(self) -> float:
        return self._own._interval() if self._link.lost else 1 / self.rate

    def _local(self) -> TokenBucket:
        return TokenBucket(self.rate, self.burst, name=self.name)

    def _script_settings(self) -> tuple[float, ...]:
        return self.rate, self.burst

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._own, self._spare = self._fallback_bucket(), []

    def _retune(self, other: Self) -> None:
        link = self._link
        super()._retune(other)
        self._own._retune(self._fallback_bucket())
        if self._link is not link:
            self._spare = []

    def _fallback_bucket(self) -> TokenBucket:
        """A process with a fifth of the rate gets a fifth of the burst."""
        rate = self.fallback or self.rate
        return TokenBucket(rate, max(1.0, self.burst * min(1.0, rate / self.rate)))

    def _own_parts(self, n: float) -> Iterator[float]:
        """`n` may be more than the smaller burst holds."""
        while n > 0:
            yield (part := min(n, self._own.burst))
            n -= part

    def _claim_spare(self, n: float) -> float | None:
        """The wait for a reservation that a cancelled waiter left, if there is one."""
        TokenBucket._check(n, None, self.burst)
        if not self._spare:
            return None
        with self._lock:
            now, spare = clock.current.now(), self._spare
            del spare[: bisect.bisect_right(spare, now, key=lambda reservation: reservation[0])]
            index = next((index for index, (_, tokens) in enumerate(spare) if tokens >= n), None)
            return None if index is None else spare.pop(index)[0] - now

    def _leave_spare(self, due: float, n: float) -> None:
        with self._lock:
            bisect.insort(self._spare, (due, n))
