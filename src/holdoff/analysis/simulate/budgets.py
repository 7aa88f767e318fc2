"""The default budget for simulated callers, which comes and goes as `drivers/default_budget.py` has it do."""

from collections.abc import Callable, Hashable

from holdoff.core.policy import Policy, with_gates
from holdoff.gates.paced import PacedBudget
from holdoff.gates.protocol import keep_time

_LEAST_LIFE = 1.0  # seconds


class DefaultBudgets:
    """One process's budgets. A group has one from when two of its calls are failing at once until it is idle again."""

    def __init__(self, policy: Policy, now: Callable[[], float]) -> None:
        self._policy, self._now = policy, now
        self._failing: dict[Hashable, int] = {}  # one such call, for each group that has any
        self._paced: dict[Hashable, tuple[PacedBudget, Policy]] = {}
        self._needed_at: dict[Hashable, float] = {}

    def enter(self, group: Hashable, call: int) -> None:
        """Note that a call has begun to fail."""
        if self._failing.setdefault(group, call) != call:
            if group not in self._paced:
                keep_time(budget := PacedBudget(), self._now)
                self._paced[group] = budget, with_gates(self._policy, [*self._policy.gates.values(), budget])
            self._needed_at[group] = self._now()

    def leave(self, group: Hashable, call: int) -> None:
        if self._failing.get(group) == call:
            del self._failing[group]

    def paced(self, group: Hashable) -> Policy | None:
        """The policy with the group's budget, if it has one now."""
        if group not in self._paced:
            return None
        (budget, policy), now = self._paced[group], self._now()
        if now - self._needed_at[group] > _LEAST_LIFE and budget.is_idle(now):
            del self._paced[group]
            return None
        return policy
