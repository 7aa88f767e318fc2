"""How slow a delay rule is at its quickest. The waits come from asking the rule."""

import bisect
import itertools

from holdoff.core.backoff import Delay, reset_time
from holdoff.core.rule import trial_turn
from holdoff.rules.schedule import Schedule

FAR = 2**62  # more failures than any series needs to settle
TABLE_SIZE = 4096  # a backoff that still grows after so many waits is bounded by the last of them


def voted_wait(rule: Delay, earlier: int, draw: float, last_delay: float = 0.0) -> float:
    """The rule's wait after `earlier` other failures since its reset."""
    return rule.vote(earlier, trial_turn(last_delay=last_delay, draw=draw))[1]


def _settles_at(rule: Delay, last: float) -> int:
    """The number of earlier failures from which every wait is the last."""
    if isinstance(rule, Schedule):
        return max((place + 1 for place in range(len(rule.delays)) if voted_wait(rule, place, 0.0) != last), default=0)
    return bisect.bisect_left(range(FAR), last, key=lambda earlier: voted_wait(rule, earlier, 0.0))


class Pace:
    """A delay rule under the lowest jitter."""

    def __init__(self, rule: Delay) -> None:
        self.rule = rule
        self.reset_after = reset_time(rule)
        self.last = voted_wait(rule, FAR, 0.0)
        self.settles = _settles_at(rule, self.last)
        size = self.settles + 1 if isinstance(rule, Schedule) else min(self.settles + 1, TABLE_SIZE)
        self.waits = [voted_wait(rule, earlier, 0.0) for earlier in range(size)]
        # Each wait lowered to the least of those after it. As these never fall, even stretches between resets
        # are the quickest, and a stretch is never quicker for starting later in the series.
        self.floors = list(itertools.accumulate(reversed(self.waits), min))[::-1]
        self._sums = [0.0, *itertools.accumulate(self.floors)]
        self._best_stretch = min(range(1, size + 1), key=lambda n: (self.reset_after + self._sums[n]) / n)

    def wait(self, earlier: int) -> float:
        return self.waits[min(earlier, len(self.waits) - 1)]

    def least_time(self, retries: int) -> float:
        """The least time for `retries` waits in a row, with the running that any resets between them need."""
        return self._time(retries, self.stretches(retries))

    def stretches(self, retries: int) -> int:
        """Into how many stretches resets should split that many retries."""
        near = retries // self._best_stretch
        return min(1, max(1, near), near + 1, key=lambda count: self._time(retries, count))

    def _time(self, retries: int, stretches: int) -> float:
        length, longer = divmod(retries, stretches)
        waiting = longer * self._sum(length + 1) + (stretches - longer) * self._sum(length)
        return (stretches - 1) * self.reset_after + waiting

    def _sum(self, length: int) -> float:
        listed = min(length, len(self.floors))
        return self._sums[listed] + (length - listed) * self.floors[-1]
