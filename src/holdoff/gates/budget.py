"""Retry budgets: limits on how much of all traffic may be retries. First attempts are never refused."""

import math
import threading
from collections.abc import Callable
from typing import ClassVar

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.core.gate import Gate
from holdoff.gates.recent import Recent

# A queue in which every item is a retry earns no budget, and would wait for ever. So a driver that waits
# gets one retry through once none has been allowed for this long.
TRICKLE_SECONDS = 1.0
ASK_AGAIN_SECONDS = 0.1


@attrs.define(eq=False, on_setattr=attrs.setters.NO_OP)
class Budget(Gate):
    role: ClassVar[str] = "budget"

    _lock: threading.Lock = attrs.field(init=False, repr=False, factory=threading.Lock)
    _now: Callable[[], float] = attrs.field(init=False, repr=False, default=clock.now)  # a simulation has its own
    _dry_since: float | None = attrs.field(init=False, repr=False, default=None)

    def _requested(self) -> None:
        """A first attempt is being sent."""

    def _answered(self, healthy: bool) -> None:
        """An attempt succeeded, or failed through the service's fault."""

    def _spend(self, now: float) -> bool:
        """Pay for one retry if the budget allows it. Called with the lock held."""
        raise NotImplementedError

    def _allow(self, *, patient: bool = False) -> bool:
        """May one retry go? `patient` is for a driver that will wait if it may not."""
        with self._lock:
            now = self._now()
            return self._or_trickle(self._spend(now), patient, now)

    async def _allow_async(self, *, patient: bool = False) -> bool:
        return self._allow(patient=patient)

    def _or_trickle(self, allowed: bool, patient: bool, now: float) -> bool:
        if allowed:
            self._dry_since = None
        elif patient and self._dry_since is None:
            self._dry_since = now
        elif patient and self._dry_since is not None and now - self._dry_since >= TRICKLE_SECONDS:
            self._dry_since, allowed = now, True
        return allowed


def retry_share(value: float | str) -> float:
    if (result := values.share(value)) >= 5:  # no budget at all, and surely a percentage without its sign
        raise ValueError(f"{values.shown(value)} is 500% or more; write a share, such as 0.2 or 20%")
    return result


@attrs.define(eq=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class RetryBudget(Budget):
    """Allows retries up to `ratio` of the first attempts in the last `window`, plus `floor` a second."""

    ratio: float = attrs.field(
        default=0.2, converter=retry_share, metadata={"doc": "Retries allowed for each first attempt: 0.2 or 20%."}
    )
    floor: float = attrs.field(
        default=10.0, converter=values.rate, metadata={"doc": "Retries a second allowed on top, whatever the traffic."}
    )
    window: float = attrs.field(
        default=10.0, converter=values.positive_duration, metadata={"doc": "How long a first attempt counts."}
    )

    _recent: Recent = attrs.field(init=False, repr=False, factory=Recent)  # retries are marked
    _floor_free_at: float = attrs.field(init=False, repr=False, default=-math.inf)

    def _requested(self) -> None:
        with self._lock:
            self._recent.add(self._now(), self.window, marked=False)

    def _spend(self, now: float) -> bool:
        return self._spend_with_floor(now, self.floor)

    def _spend_with_floor(self, now: float, floor: float) -> bool:
        recent = self._recent
        recent.forget_old(now, self.window)
        if recent.marked + 1 <= self.ratio * (recent.events - recent.marked) + 1e-9:
            recent.add(now, self.window, marked=True)
            return True
        if not floor:
            return False
        # The floor saves up one second's worth, or one retry if that is more.
        free_at = max(min(self._floor_free_at, now + 1e-6), now - max(1.0, 1 / floor)) + 1 / floor
        if free_at > now + 1e-6:
            return False
        self._floor_free_at = free_at
        return True


def thousandths(value: float | str) -> float:
    """gRPC keeps three decimals, and drops the rest."""
    if not 0.001 <= (result := values.number(value)) <= 1000:
        raise ValueError(f"{values.shown(value)} is not between 0.001 and 1000")
    return math.floor(result * 1000 + 1e-6) / 1000


@attrs.define(eq=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class GrpcBudget(Budget):
    """gRPC's token counter. A failure costs a token, a success earns `token_ratio`, and retries need over half."""

    max_tokens: float = attrs.field(
        default=10.0, converter=thousandths, metadata={"doc": "Where gRPC's counter starts, and its ceiling."}
    )
    token_ratio: float = attrs.field(
        default=0.1, converter=thousandths, metadata={"doc": "Tokens that a success earns. A failure costs 1."}
    )

    _missing: int = attrs.field(init=False, repr=False, default=0)  # thousandths below the ceiling: exact

    @property
    def tokens(self) -> float:
        return max(0, self._ceiling() - self._missing) / 1000

    def _ceiling(self) -> int:
        return round(self.max_tokens * 1000)

    def _cost(self, healthy: bool) -> int:
        return -round(self.token_ratio * 1000) if healthy else 1000

    def _answered(self, healthy: bool) -> None:
        with self._lock:
            self._missing = min(max(self._missing + self._cost(healthy), 0), self._ceiling())

    def _spend(self, now: float) -> bool:
        return 2 * self._missing < self._ceiling()
