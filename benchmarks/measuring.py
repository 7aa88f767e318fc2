"""Timing and verdicts. Only ratios from one run are judged, since the machine's speed cancels out of them."""

import gc
import time
from dataclasses import dataclass

from benchmarks.batches import MODES
from holdoff import Backoff, Classify, ConsecutiveLimit, Policy, TotalLimit

# A row fails only when its ratio is over this many times its target. Noise seen on a busy machine is less.
MARGIN = 1.5
PLENTY = 1e12  # tokens, so that nothing waits for one


@dataclass
class Ratio:
    """holdoff's cost divided by something else's, so lower is better."""

    work: str
    against: str
    ratio: float
    target: float | None
    margin: float = MARGIN

    @property
    def verdict(self):
        if self.target is None:
            return ""
        return "met" if self.ratio <= self.target else "missed" if self.ratio <= self.target * self.margin else "FAILED"


def policy(*parts, initial=0.1, also=(), **options):
    table = Classify(transient=[ConnectionError, "UNAVAILABLE", *also], success=["ALREADY_EXISTS"])
    return Policy(table, ConsecutiveLimit(20), TotalLimit(50), Backoff(initial), *parts, **options)


def race(contenders, rounds, timer=time.process_time):
    """Each contender's best microseconds for one operation, by default of CPU. They take turns, so all meet one noise.

    A contender is a function that does a batch of operations and returns how many.
    """
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, batch in contenders.items():
            gc.collect()  # or one contender would pay for another's garbage
            began = timer()
            operations = batch()
            best[name] = min(best[name], (timer() - began) / operations * 1e6)
    return best


def ratio(work, costs, against, target=None):
    return Ratio(work, against, costs["holdoff"] / costs[against], target)


def duel(work, against, target, contenders, rounds):
    """The figures, and holdoff's ratio to one peer, in each mode. `contenders(mode)` gives their batches by name."""
    figures = {f"{work}, {mode}": race(contenders(mode), rounds) for mode in MODES}
    return figures, [ratio(row, costs, against, target) for row, costs in figures.items()]
