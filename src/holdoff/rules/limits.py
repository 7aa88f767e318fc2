"""Rules that give up. `retries = N` allows N retries, so failure N + 1 is the last."""

import bisect
from typing import ClassVar

import attrs

from holdoff.core import values
from holdoff.core.rule import Exceeded, Rule, Turn, Vote
from holdoff.core.state import Memory


@attrs.frozen(field_transformer=values.settings)
class ConsecutiveLimit(Rule):
    """Gives up after more than `retries` failures with no progress between them."""

    type_name: ClassVar[str] = "consecutive"

    retries: int = attrs.field(converter=values.count, metadata={"doc": "Retries allowed without progress."})
    min_progress: float = attrs.field(
        default=0.0,
        converter=values.duration,
        metadata={"doc": "How long an attempt must run after its progress to reset the count."},
    )

    def after_progress(self, memory: int | None, ran_for: float) -> Memory:
        return 0 if ran_for >= self.min_progress else memory

    def vote(self, memory: int | None, turn: Turn) -> tuple[Memory, Vote]:
        count = (memory or 0) + 1
        return count, Exceeded(count, self.retries) if count > self.retries else None


@attrs.frozen(field_transformer=values.settings)
class TotalLimit(Rule):
    """Gives up after more than `retries` failures in the work's lifetime. Nothing resets it."""

    type_name: ClassVar[str] = "total"
    bounds: ClassVar[bool] = True

    retries: int = attrs.field(converter=values.count, metadata={"doc": "Retries allowed in all."})

    def vote(self, memory: None, turn: Turn) -> tuple[Memory, Vote]:
        # It keeps no count of its own, so a cap that is added later applies to history already stored.
        if self.only is None and not self.exempt:
            count = sum(turn.tallies.values())
        else:
            count = sum(tally for kind, tally in turn.tallies.items() if self.sees(kind))
        return None, Exceeded(count, self.retries) if count > self.retries else None


@attrs.frozen(field_transformer=values.settings)
class WindowLimit(Rule):
    """Gives up when more than `retries` failures are younger than `per`."""

    type_name: ClassVar[str] = "window"

    retries: int = attrs.field(converter=values.count, metadata={"doc": "Retries allowed within the window."})
    per: float = attrs.field(converter=values.positive_duration, metadata={"doc": "The length of the window."})

    def vote(self, memory: tuple[float, ...] | None, turn: Turn) -> tuple[Memory, Vote]:
        times, now = memory or (), turn.now  # oldest first
        oldest, future = bisect.bisect(times, False, key=lambda at: now - at < self.per), bisect.bisect(times, now)
        # A time in the future means that the clock stepped back. That failure ages from now.
        young = times[oldest:future] + (now,) * (len(times) - future + 1)
        return young, Exceeded(len(young), self.retries) if len(young) > self.retries else None


@attrs.frozen(field_transformer=values.settings)
class Deadline(Rule):
    """Gives up at once if the retry would start `after` or more from the first event."""

    type_name: ClassVar[str] = "deadline"
    bounds: ClassVar[bool] = True

    after: float = attrs.field(
        converter=values.duration, metadata={"doc": "No retry starts this long after the first event."}
    )

    def cutoff(self) -> float:
        return self.after
