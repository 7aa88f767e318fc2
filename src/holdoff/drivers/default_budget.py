"""The paced budget that calls have when their policy names none.

There is one for each *site*: a function, or an adapter's host or method. The process keeps them and not the policy,
so they hold for a function that is decorated afresh for each call. A site has one only from when two of its calls are
failing at once until it is idle again. At other times a call runs as if there were none, and pays nothing for it.
"""

import functools
from collections.abc import Hashable
from typing import Any

from holdoff import clock, locks
from holdoff.core.policy import Policy, PolicySource, with_gates

Site = tuple[str, Hashable, Hashable]

_SWEEP_SECONDS = 1.0


class Paced:
    """Stands in for one run's policy, and adds a site's budget to it."""

    def __init__(self, source: PolicySource, budget: "_Budget") -> None:
        self.source, self.budget = source, budget
        self._pair = budget.latest

    @property
    def current(self) -> Policy:
        """The same object until a reload, since a new one could cost the run its place in a line."""
        if not has_default_budget(policy := self.source.current):
            return policy
        if self._pair is None or self._pair[0] is not policy:
            self._pair = self.budget.latest = policy, with_gates(policy, [*policy.gates.values(), self.budget.gate])
        return self._pair[1]


class _Budget:
    def __init__(self, name: Hashable) -> None:
        from holdoff.gates.paced import PacedBudget

        self.gate: PacedBudget = PacedBudget().for_group(name)
        self.clock = clock.current
        self.needed_until = clock.now()  # the gate knows nothing of a failed call until its backoff is over
        self.latest: tuple[Policy, Policy] | None = None  # a policy, and the same with the gate, for runs to share

    def is_idle(self, now: float) -> bool:
        return self.clock is not clock.current or (now - self.needed_until > _SWEEP_SECONDS and self.gate.is_idle(now))


budgets: dict[Site, _Budget] = {}
_failing: dict[Site, int] = {}  # for each site that has a failing call, the id of one
_swept_at = 0.0


def has_default_budget(policy: Policy) -> bool:
    return policy.budget and "budget" not in policy.gates


def site_of(policy: Policy, owner: Any, group: Hashable) -> Site:
    """A function goes by its name, which stays the same when it is made, bound or wrapped afresh."""
    while isinstance(owner, functools.partial):
        owner = owner.func
    name = getattr(owner, "__qualname__", None)
    return policy.name, (getattr(owner, "__module__", None), name) if name else id(owner), group


def enter(site: Site, call: int, name: Hashable, backoff: float) -> Site:
    """Note that a call is failing. `name` is what the log calls its site, if that has no group."""
    if _failing.setdefault(site, call) != call:
        if (budget := budgets.get(site)) is None or budget.clock is not clock.current:
            budget = budgets[site] = _Budget(name if site[2] is None else site[2])
        budget.needed_until = max(budget.needed_until, clock.now() + backoff)
    return site


def leave(site: Site, call: int) -> None:
    if _failing.get(site) == call:
        _failing.pop(site, None)


def paced(source: PolicySource, site: Site) -> PolicySource:
    """The source with its site's budget, if there is one now."""
    global _swept_at
    if not 0 <= (now := clock.now()) - _swept_at < _SWEEP_SECONDS:
        _swept_at = now
        for idle in [each for each, budget in budgets.copy().items() if budget.is_idle(now)]:
            budgets.pop(idle, None)
    if (budget := budgets.get(site)) is None or budget.clock is not clock.current:
        return source
    if isinstance(source, Paced):
        return source if source.budget is budget else Paced(source.source, budget)
    return Paced(source, budget)


locks.after_fork(budgets.clear)
locks.after_fork(_failing.clear)
