"""Upper bounds on the sum of one run's waits: its backoffs under the highest jitter, and its waits at gates."""

import math

from holdoff.analysis.check.adversary import Adversary
from holdoff.analysis.check.caps import most_retries
from holdoff.analysis.check.pace import FAR, TABLE_SIZE, voted_wait
from holdoff.analysis.check.packing import Cap
from holdoff.core.backoff import Delay
from holdoff.core.gate import label
from holdoff.core.policy import Policy, plan_of
from holdoff.drivers.default_budget import has_default_budget
from holdoff.gates.health import MOST_PATIENCE
from holdoff.gates.hedge import Hedge
from holdoff.gates.last import LEAST_BACKOFF
from holdoff.rules.schedule import Schedule


def holding_gates(policy: Policy) -> tuple[str, ...]:
    """The gates at which work can wait. A queue waits even at those that make a call give up."""
    return tuple(label(gate) for gate in policy.gates.values() if not isinstance(gate, Hedge))


def longest_wait_with_gates(adversary: Adversary) -> float:
    """Other work can keep a gate shut, so only deadlines help. Those of `transient` apply before the first failure."""
    return max(_last_deadline(adversary), adversary.deadline("transient"))


def with_default_budget(adversary: Adversary, backoff: float, retries: float) -> float:
    """A call's retries are held, in all, for as long as its backoffs would have lasted, and the budget's patience."""
    if not (retries and has_default_budget(adversary.policy)):
        return backoff
    return min(2 * backoff + retries * LEAST_BACKOFF + MOST_PATIENCE, _last_deadline(adversary))


def longest_wait(adversary: Adversary, caps: list[Cap], retries: float) -> float:
    """The most that a run waits if no server sends a hint. `retries` bounds the run. Either may be infinite."""
    rules = _delay_rules(adversary)
    # Two bounds: every retry waits for the slowest rule, or every rule's waits are served in full.
    together = _sum_of_waits(rules, retries, 0.0)
    # Decorrelated jitter grows from the last wait, which another rule may have made long.
    last_delay = math.inf if len(rules) > 1 else 0.0
    counts = [min(retries, most_retries(adversary.seen_by(rule), caps)) for rule in rules]
    apart = sum(_sum_of_waits([rule], count, last_delay) for rule, count in zip(rules, counts, strict=True))
    return min(together, apart, _last_deadline(adversary))


def longest_wait_with_hints(adversary: Adversary, retries: float, max_hint: float | None) -> float:
    """The most that a run waits if a server asks for `max_hint` every time."""
    spread = max((plan_of(adversary.policy).by_kind[kind].hint_spread for kind in adversary.kinds), default=0.0)
    each = max([math.inf if max_hint is None else max_hint * (1 + spread), *map(_ceiling, _delay_rules(adversary))])
    return min(retries * each if retries and each else 0.0, _last_deadline(adversary))


def _delay_rules(adversary: Adversary) -> list[Delay]:
    return [rule for rule in adversary.rules if isinstance(rule, Delay) and adversary.seen_by(rule)]


def _last_deadline(adversary: Adversary) -> float:
    return max(map(adversary.deadline, adversary.kinds), default=0.0)


def _ceiling(rule: Delay) -> float:
    places = range(len(rule.delays)) if isinstance(rule, Schedule) else ()
    return max(voted_wait(rule, earlier, 1.0, math.inf) for earlier in (*places, FAR))


def _sum_of_waits(rules: list[Delay], retries: float, last_delay: float) -> float:
    # A reset can bring any earlier wait back, so the nth wait is at most the longest of the first n.
    ceiling, total, wait = max(map(_ceiling, rules), default=0.0), 0.0, 0.0
    for earlier in range(int(min(retries, TABLE_SIZE))):
        if wait == ceiling:
            break
        wait = max(wait, *(voted_wait(rule, earlier, 1.0, max(wait, last_delay)) for rule in rules))
        total, retries = total + wait, retries - 1
    return total + (retries * ceiling if ceiling else 0.0)
