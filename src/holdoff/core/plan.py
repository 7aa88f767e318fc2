"""Which rules see which kinds, worked out and checked once, when a policy is built."""

import copy
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import attrs

from holdoff.core import values
from holdoff.core.backoff import Backoff, Delay
from holdoff.core.classify import ENDING, Classify, matcher_of
from holdoff.core.gate import GateBase, label
from holdoff.core.rule import Rule, memory_key, optional_kinds

# A give-up names these itself, so no rule may.
RESERVED_NAMES = ("fatal", "server", "aborted")


class KindPlan:
    """What happens to one retried kind."""

    __slots__ = ("cutoffs", "deadline", "hint_spread", "voters")

    def __init__(self, kind: str, rules: Sequence[Rule]) -> None:
        seeing = [rule for rule in rules if rule.sees(kind)]
        self.voters = tuple((memory_key(rule), rule) for rule in seeing)
        self.cutoffs = tuple((after, rule.name) for rule in seeing if (after := _cutoff_of(rule)) is not None)
        self.deadline = min((after for after, _ in self.cutoffs), default=math.inf)
        spreads = any(isinstance(rule, Delay) and rule.jitter not in ("none", "grpc") for rule in seeing)
        self.hint_spread = 0.1 if spreads else 0.0  # the share that a winning hint may gain


class Plan:
    """A policy's rules, arranged for the step."""

    __slots__ = ("by_kind", "gates", "has_deadline", "is_bare", "matcher", "needs_loop", "rules")

    is_bare: bool  # a first attempt needs no gate and no clock
    needs_loop: bool  # it has aiolimiter's limiter
    gates: Any  # for the engine, which puts them in order when it first needs them

    def __init__(self, classify: Classify, rules: Sequence[Rule]) -> None:
        self.matcher = matcher_of(classify)
        voting = _with_default_backoff(rules, self.matcher.retried)
        self.rules = tuple((memory_key(rule), rule) for rule in voting)
        self.by_kind = {kind: KindPlan(kind, voting) for kind in self.matcher.retried}
        self.has_deadline = any(rule.cutoff() is not None for rule in rules)

    def around(self, gates: Iterable[object], has_timeouts: bool) -> "Plan":
        """A copy for a policy that has these gates, and perhaps time-outs."""
        plan, gates = copy.copy(self), list(gates)
        plan.is_bare = not (gates or has_timeouts or self.has_deadline)
        plan.needs_loop = not all(isinstance(gate, GateBase) for gate in gates)
        plan.gates = None
        return plan

    def missed(self, kind: str | None, since: float | None, start: float) -> tuple[str, float, float] | None:
        """The deadline that an attempt at `start` would miss: its rule, the seconds gone by, and its limit.

        `kind` is that of the last failure. Before the first, the deadlines for `transient` apply.
        """
        if since is not None and (planned := self.by_kind.get(kind or "transient")):
            for after, name in planned.cutoffs:
                if start >= since + after:
                    return name, float(start - since), float(after)
        return None

    def cutoff(self, kind: str | None, since: float | None) -> float:
        """The time from which an attempt would miss a deadline. Infinite if there is none."""
        planned = self.by_kind.get(kind or "transient")
        return math.inf if since is None or planned is None else since + planned.deadline


def _with_default_backoff(rules: Sequence[Rule], kinds: Collection[str]) -> list[Rule]:
    unpaced = [kind for kind in kinds if not any(rule.paces and rule.sees(kind) for rule in rules)]
    if not unpaced:
        return list(rules)
    taken = any(values.fold(rule.name) == "backoff" for rule in rules)
    default = Backoff(name="default-backoff" if taken else "backoff", only=unpaced)
    return sorted([*rules, default], key=lambda rule: values.fold(rule.name))


def _cutoff_of(rule: Rule) -> float | None:
    after = rule.cutoff()
    if after is None or after == math.inf:
        return None
    return values.named(f"the cutoff of rule {rule.name}", values.duration)(after)  # type: ignore[no-any-return]


def check_rules(classify: Classify, rules: Sequence[Rule], endless: frozenset[str]) -> None:
    names: set[str] = set()
    for rule in rules:
        name = values.fold(rule.name)
        if name in RESERVED_NAMES:
            raise values.SettingError(
                f"rules.{rule.name}", "that name is reserved for holdoff's own give-ups; choose another"
            )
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
            f' that applies to them (total = 20, or deadline = "1h"), or say that you mean it (endless = [{listing}])'
        )


def check_gates(classify: Classify, gates: Iterable[Any]) -> None:
    """Refuse a misspelt kind in a gate's settings, which would silently match nothing."""
    for gate in gates:
        for field in attrs.fields(type(gate)) if attrs.has(type(gate)) else ():
            if field.metadata.get("parse") in (values.kinds, optional_kinds):
                _check_kinds(f"{label(gate)}.{field.name}", getattr(gate, field.name) or (), classify)


def unbounded_kinds(classify: Classify, rules: Sequence[Rule]) -> set[str]:
    """The kinds that can occur and that no total or deadline sees."""
    return {
        kind for kind in matcher_of(classify).reachable() if not any(rule.bounds and rule.sees(kind) for rule in rules)
    }


def _check_kinds(setting: str, kinds: Collection[str], classify: Classify) -> None:
    for kind in sorted(kinds):
        if kind in ENDING:
            raise values.SettingError(setting, f"{kind} is never retried, so no rule can apply to it")
        if kind not in (retried := matcher_of(classify).retried):
            raise values.SettingError(setting, values.unknown("kind", kind, retried))
