"""Warnings for a setting that another one overrules, often one that was inherited and is not in sight."""

from collections.abc import Iterator

import attrs

from holdoff.analysis.check.adversary import Adversary
from holdoff.analysis.check.report import Note
from holdoff.analysis.words import listing
from holdoff.core.backoff import Backoff, Delay, wait_range
from holdoff.core.policy import Policy
from holdoff.core.rule import Rule
from holdoff.core.values import spell

_GRPC_JITTER_REACH = 1.2


def overruled_settings(policy: Policy, adversary: Adversary) -> Iterator[Note]:
    for rule in policy.rules:
        if rule not in adversary.unknown_rules:
            for setting, reason in _of_rule(rule):
                yield _note(f"{rule.name}.{setting}", reason)
            if isinstance(rule, Delay) and (longer := _always_longer(rule, adversary)):
                yield _note(rule.name, f"the longest wait wins, and that of `{longer.name}` is always longer")
    if policy.long_hint == "give_up" and policy.max_hint is None:
        yield _note("long_hint", "max_hint is unlimited, so no hint is too long")


def _note(setting: str, reason: str) -> Note:
    return Note("overruled", setting, f"`{setting}` is overruled: {reason}.")


def _of_rule(rule: Rule) -> Iterator[tuple[str, str]]:
    if both := sorted(rule.exempt & (rule.only or frozenset())):
        yield "only", f"exempt lists {listing(both)} too, and exempt wins"
    if not isinstance(rule, Backoff):
        return
    if rule.initial > rule.max:
        yield "initial", f"it is {spell(rule.initial)}, and max cuts every wait to {spell(rule.max)}"
    if rule.jitter == "decorrelated" and rule.factor != attrs.fields(Backoff).factor.default:
        yield "factor", "decorrelated jitter lets each wait grow by up to 3 times"


def _always_longer(rule: Delay, adversary: Adversary) -> Rule | None:
    """A rule that sees all that this one does, and whose shortest wait is above this one's longest."""
    seen = adversary.seen_by(rule)
    longest = wait_range(rule)[1] * (_GRPC_JITTER_REACH if rule.jitter == "grpc" else 1)
    longer = (pace.rule for pace in adversary.all_paces if pace.floors[0] > longest)
    return next((other for other in longer if seen and all(map(other.sees, seen))), None)
