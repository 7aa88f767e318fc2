"""One run of one policy: what its processes share, and what they count."""

from collections import Counter
from collections.abc import Callable

import attrs

from holdoff.analysis.simulate.agenda import Agenda
from holdoff.analysis.simulate.models import Model
from holdoff.core.policy import Policy


@attrs.define
class Tally:
    """What one policy did, over all processes."""

    sent: Counter[int] = attrs.Factory(Counter)  # attempts, by the second in which they started
    served: Counter[int] = attrs.Factory(Counter)  # the same, for those that succeeded
    failed: Counter[int] = attrs.Factory(Counter)
    took: list[float] = attrs.Factory(list)  # from arrival to success
    give_ups: Counter[str] = attrs.Factory(Counter)  # by rule
    held: Counter[str] = attrs.Factory(Counter)  # attempts that were delayed or refused, by gate
    breaker_opened: int = 0

    @property
    def ended(self) -> int:
        return len(self.took) + self.give_ups.total()

    def breaker_changed(self, gate: str, state: str) -> None:
        self.breaker_opened += state == "open"


@attrs.frozen
class World:
    """What all processes share."""

    policy: Policy
    model: Model
    agenda: Agenda
    tally: Tally
    draw: Callable[[], float]  # for jitter
