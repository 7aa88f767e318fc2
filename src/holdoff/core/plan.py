"""Which rules see which kinds, worked out and checked once, when a policy is built."""

from collections.abc import Collection, Sequence

import attrs

from holdoff.core import values
from holdoff.core.backoff import Backoff, Delay
from holdoff.core.classify import ENDING, Classify
from holdoff.core.rule import Rule

# A give-up names these itself, so no rule may.
RESERVED_NAMES = ("fatal", "server", "aborted")


@attrs.frozen
class Plan:
    """What happens to one retried kind."""

    voters: tuple[tuple[str, Rule], ...]  # memory keys and rules, by name
    cutoffs: tuple[tuple[float, str], ...]  # seconds and rule names, by name
    hint_spread: float  # the share that a winning hint may gain

    def missed(self, since: float, start: float) -> tuple[str, float, float] | None:
        """The deadline that a retry at `start` would miss: its rule, the seconds gone by, and its limit."""
        for after, name in self.cutoffs:
            if start >= since + after:
                return name, float(start - since), float(after)
        return None


def with_default_backoff(rules: Sequence[Rule], kinds: Collection[str]) -> list[Rule]:
    unpaced = [kind for kind in kinds if not any(rule.paces and rule.sees(kind) for rule in rules)]
    if not unpaced:
        return list(rules)
    taken = any(values.fold(rule.name) == "backoff" for rule in rules)
    default = Backoff(name="default-backoff" if taken else "backoff", only=unpaced)
    return sorted([*rules, default], key=lambda rule: values.fold(rule.name))


def plan_for(kind: str, rules: Sequence[Rule]) -> Plan:
    seeing = [rule for rule in rules if rule.sees(kind)]
    cutoffs = tuple((after, rule.name) for rule in seeing if (after := rule.cutoff()) is not None)
    spreads = any(isinstance(rule, Delay) and rule.jitter not in ("none", "grpc") for rule in seeing)
    return Plan(
        voters=tuple((rule._memory_key(), rule) for rule in seeing),
        cutoffs=cutoffs,
        hint_spread=0.1 if spreads else 0.0,
    )


def check_rules(classify: Classify, rules: Sequence[Rule], endless: frozenset[str]) -> None:
    names: set[str] = set()
    for rule in rules:
        name = values.fold(rule.name)
        if name in RESERVED_NAMES:
            raise values.SettingError(f"rules.{rule.name}", "give-ups already use that name; choose another")
        if name in names:
            raise values.SettingError(f"rules.{rule.name}", "two rules have this name; give one a name= of its own")
        names.add(name)
        _check_kinds(f"rules.{rule.name}.only", rule.only or (), classify)
        _check_kinds(f"rules.{rule.name}.exempt", rule.exempt, classify)
    _check_kinds("endless", endless, classify)
    if unbounded := sorted(unbounded_kinds(classify, rules) - endless):
        listing = ", ".join(f'"{kind}"' for kind in sorted({*unbounded, *endless}))
        raise ValueError(
            f"failures of kind {', '.join(unbounded)} could be retried for ever. Either add a total or a deadline"
            f' that sees them (total = 20, or deadline = "1h"), or say that you mean it (endless = [{listing}])'
        )


def unbounded_kinds(classify: Classify, rules: Sequence[Rule]) -> set[str]:
    """The kinds that can occur and that no total or deadline sees."""
    return {kind for kind in classify._reachable() if not any(rule.bounds and rule.sees(kind) for rule in rules)}


def _check_kinds(setting: str, kinds: Collection[str], classify: Classify) -> None:
    for kind in sorted(kinds):
        if kind in ENDING:
            raise values.SettingError(setting, f"{kind} ends the work, so no rule sees it")
        if kind not in classify._retried:
            raise values.SettingError(setting, values.unknown("kind", kind, classify._retried))
