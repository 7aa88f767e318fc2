"""Fresh copies of a policy's gates, which keep a simulation's time and report to nobody else."""

from collections.abc import Callable
from typing import Any

import attrs

from holdoff.core.gate import Gate
from holdoff.core.policy import Policy
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.budget import Budget


def is_shared(gate: object) -> bool:
    """Whether it lives on a server, where all processes see the same one."""
    return hasattr(gate, "_local")


def label(gate: object) -> str:
    return gate._label() if isinstance(gate, Gate) else "limiter"


class GateCopier:
    def __init__(self, policy: Policy, now: Callable[[], float], breaker_changed: Callable[[str, str], object]) -> None:
        self._gates, self._now, self._breaker_changed = policy.gates, now, breaker_changed
        self._shared = {role: self._copy(gate._local()) for role, gate in policy.gates.items() if is_shared(gate)}

    def for_process(self) -> dict[str, Any]:
        """By role."""
        return {role: self._shared.get(role) or self._copy(gate) for role, gate in self._gates.items()}

    def _copy(self, gate: Any) -> Gate:
        if not isinstance(gate, Gate):  # aiolimiter's
            return TokenBucket(gate.max_rate / gate.time_period, gate.max_rate)
        twin = attrs.evolve(gate)
        if isinstance(twin, Budget | CircuitBreaker):
            twin._now = self._now
        if isinstance(twin, CircuitBreaker):
            twin._report = self._breaker_changed
        return twin
