"""Fresh copies of a policy's gates, which keep a simulation's time and report to nobody else."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from holdoff.analysis.simulate.agenda import Agenda
from holdoff.core.gate import Gate
from holdoff.core.policy import Policy
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.budget import Budget

W = TypeVar("W")


def is_shared(gate: object) -> bool:
    """Whether it lives on a server, where all processes see the same one."""
    return hasattr(gate, "_local")


def label(gate: object) -> str:
    return gate._label() if isinstance(gate, Gate) else "limiter"


class TokenLine:
    """Those who wait for a bucket's tokens: first come, first served, and one who leaves has cost none."""

    def __init__(self, bucket: TokenBucket, agenda: Agenda) -> None:
        self.bucket, self._agenda = bucket, agenda
        self._waiters: OrderedDict[Any, Callable[[Any], object]] = OrderedDict()
        self._timer_set = False

    def take(self, waiter: W, served: Callable[[W], object]) -> bool:
        """True if it has a token now. Otherwise `served` is called once it has."""
        if not self._timer_set and self._take_or_set_timer():
            return True
        self._waiters[waiter] = served
        return False

    def leave(self, waiter: object) -> None:
        self._waiters.pop(waiter, None)

    def _take_or_set_timer(self) -> bool:
        now = self._agenda.now
        wait = self.bucket._take(1.0, now, False)
        if wait:
            self._timer_set = True
            self._agenda.at(now + wait, TokenLine._serve, self)
        return not wait

    def _serve(self) -> None:
        if self._waiters:
            self.bucket.reserve(now=self._agenda.now)  # the token is there, but for rounding
            self._serve_first()
        while self._waiters:
            if not self._take_or_set_timer():
                return
            self._serve_first()
        self._timer_set = False

    def _serve_first(self) -> None:
        waiter, served = self._waiters.popitem(last=False)
        served(waiter)


class GateCopier:
    def __init__(self, policy: Policy, agenda: Agenda, breaker_changed: Callable[[str, str], object]) -> None:
        self._gates, self._agenda, self._breaker_changed = policy.gates, agenda, breaker_changed
        self._now = lambda: agenda.now
        self._shared = {role: self._copy(gate._local()) for role, gate in policy.gates.items() if is_shared(gate)}

    def for_process(self) -> dict[str, Any]:
        """By role. The limiter comes as its `TokenLine`."""
        return {role: self._shared.get(role) or self._copy(gate) for role, gate in self._gates.items()}

    def _copy(self, gate: Any) -> Gate | TokenLine:
        if not isinstance(gate, Gate):  # aiolimiter's
            gate = TokenBucket(gate.max_rate / gate.time_period, gate.max_rate)
        twin: Gate = attrs.evolve(gate)
        if isinstance(twin, TokenBucket):
            return TokenLine(twin, self._agenda)
        if isinstance(twin, Budget | CircuitBreaker):
            twin._now = self._now
        if isinstance(twin, CircuitBreaker):
            twin._report = self._breaker_changed
        return twin
