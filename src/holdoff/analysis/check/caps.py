"""Limits that every run obeys: the totals, and how many retries each other rule lets in before each deadline."""

import bisect
import math
from collections.abc import Callable, Collection, Iterator
from fractions import Fraction

from holdoff.analysis.check.adversary import START, Adversary
from holdoff.analysis.check.pace import FAR
from holdoff.analysis.check.packing import Cap, pack
from holdoff.core.state import State
from holdoff.core.values import LARGEST
from holdoff.rules.limits import ConsecutiveLimit, WindowLimit


def total_caps(adversary: Adversary, state: State = START) -> list[Cap]:
    """What is left of each total."""
    return list(zip(map(adversary.seen_by, adversary.totals), adversary.room(state), strict=True))


def find_caps(adversary: Adversary, endless: Collection[str]) -> list[Cap]:
    """The caps that every run obeys. Each kind that is not endless is under at least one."""
    caps = total_caps(adversary)
    for deadline in sorted({adversary.deadline(kind) for kind in adversary.kinds} - {math.inf}):
        due = frozenset(kind for kind in adversary.kinds if adversary.deadline(kind) <= deadline)
        for kinds, least_time in _slowness(adversary):
            if kinds & due and (most := _most_before(deadline, least_time, _adds_exactly(adversary))) is not None:
                caps.append((kinds & due, most))
    uncapped = set(adversary.kinds).difference(endless, *(kinds for kinds, _ in caps))
    return caps + [(frozenset([kind]), _crude_cap(adversary, kind)) for kind in sorted(uncapped)]


def most_retries(kinds: Collection[str], caps: list[Cap]) -> float:
    """An upper bound on the retried failures of these kinds in one run. It may be infinite."""
    if set(kinds).difference(*(capped for capped, _ in caps)):
        return math.inf
    return or_infinity(pack(sorted(kinds), caps).bound)


def or_infinity(count: int | None) -> float:
    """The count, or infinity if there is none or it is too large to multiply by a time."""
    return math.inf if count is None or count > LARGEST else count


def least_wait(adversary: Adversary, kind: str) -> float:
    return max((pace.floors[0] for pace in adversary.paces(kind)), default=0.0)


def _slowness(adversary: Adversary) -> Iterator[tuple[frozenset[str], Callable[[int], float]]]:
    """Sets of kinds, each with the earliest time at which its nth retry can start."""
    for pace in adversary.all_paces:
        yield adversary.seen_by(pace.rule), pace.least_time
    for rule in adversary.rules:
        if isinstance(rule, WindowLimit | ConsecutiveLimit) and rule.retries:
            pause = rule.per if isinstance(rule, WindowLimit) else rule.min_progress
            yield adversary.seen_by(rule), _in_bursts(rule.retries, pause)
    # Kinds with different delay rules still share one clock.
    for wait in {least_wait(adversary, kind) for kind in adversary.kinds}:
        yield frozenset(kind for kind in adversary.kinds if least_wait(adversary, kind) >= wait), _evenly(wait)


def _in_bursts(size: int, pause: float) -> Callable[[int], float]:
    return lambda retries: (retries - 1) // size * pause


def _evenly(wait: float) -> Callable[[int], float]:
    return lambda retries: retries * wait


def _most_before(deadline: float, least_time: Callable[[int], float], exact: bool) -> int | None:
    def misses(retries: int) -> bool:
        # The step adds the waits one by one, and each sum may be rounded down.
        rounding = 0.0 if exact and deadline < 2**32 else min((retries + 8) * 2.0**-51, 1e-3)
        return least_time(retries) * (1 - rounding) >= deadline

    return bisect.bisect_left(range(1, FAR), True, key=misses) if misses(FAR) else None


def _spans(adversary: Adversary) -> list[float]:
    """The lengths of time that the adversary's clock can move by."""
    windows = [rule.per for rule in adversary.rules if isinstance(rule, WindowLimit)]
    return [
        *windows,
        *adversary.reset_times(adversary.kinds),
        *(wait for pace in adversary.all_paces for wait in pace.waits),
    ]


def _adds_exactly(adversary: Adversary) -> bool:
    return all((span * 2**16).is_integer() for span in _spans(adversary))


def _crude_cap(adversary: Adversary, kind: str) -> int:
    """A loose cap, for a kind that only several rules together keep from looping.

    While the clock stands still it cannot outlast every count and schedule, or it would have been found endless.
    """
    counts = [rule.retries for rule in adversary.rules if isinstance(rule, ConsecutiveLimit | WindowLimit)]
    at_once = 2 + max([0, *counts, *(pace.settles for pace in adversary.all_paces)])
    tick = min(filter(None, _spans(adversary)))
    return at_once * (2 + math.ceil(Fraction(adversary.deadline(kind)) / Fraction(tick)))
