"""One run of one policy: what its processes share, and what they count."""

import copy
import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from holdoff.analysis.simulate.events import Events
from holdoff.analysis.simulate.models import Model
from holdoff.core.decision import Decision
from holdoff.core.failure import Failure
from holdoff.core.gate import AsyncLimiter, label
from holdoff.core.policy import Policy, with_gates
from holdoff.engine.execution import Execution
from holdoff.engine.host import Host
from holdoff.engine.scheduler import Item
from holdoff.engine.timeouts import next_timeout
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.protocol import Gate, Request, keep_time

_START_UTC = 1_798_761_600.0  # 2027-01-01T00:00Z, for a gate that reads the wall time


class Client(Item):
    __slots__ = ("execution", "failure", "group", "held_by", "index", "second")

    execution: Execution
    second: int  # in which the attempt in flight started
    failure: Failure | None  # with which it will end

    def __init__(self, index: int, group: int) -> None:
        self.index, self.group, self.wait_id, self.lane = index, group, None, None
        self.held_by: tuple[str, ...] = ()  # the gates that have held back its next attempt

    @property
    def is_retry(self) -> bool:
        return self.execution.number > 0

    def may_wait_unasked(self, group: Hashable) -> bool:
        return not self.execution.number and self.group == group


@attrs.define
class Tally:
    """What one policy did, over all processes. The engine reports to it in place of the telemetry."""

    events: Events
    sent: Counter[int] = attrs.Factory(Counter)  # attempts, by the second in which they started
    served: Counter[int] = attrs.Factory(Counter)  # the same, for those that succeeded
    failed: Counter[int] = attrs.Factory(Counter)
    took: list[float] = attrs.Factory(list)  # from arrival to success
    give_ups: Counter[str] = attrs.Factory(Counter)  # by rule
    held: Counter[str] = attrs.Factory(Counter)  # attempts that were delayed or refused, by gate
    opened: Counter[str] = attrs.Factory(Counter)  # by gate
    served_by: Counter[int] = attrs.Factory(Counter)  # successes under steady traffic, by process
    limits: dict[str, dict[int, float]] = attrs.Factory(dict)  # by gate: the sum over its copies, by second
    _latest: dict[int, tuple[Gate, float]] = attrs.Factory(dict)  # each copy's limit, by id
    fault: tuple[str, Exception] | None = None  # the first of any gate

    @property
    def ended(self) -> int:
        return len(self.took) + self.give_ups.total()

    def gave_up(self, policy: str, decision: Decision, subject: object = None, is_awaited: bool = False) -> None:
        self.give_ups[decision.rule or ""] += 1

    def held_back(self, policy: str, gate: Gate, request: Request) -> None:
        client: Any = request.key
        if (name := label(gate)) not in client.held_by:
            client.held_by += (name,)
            self.held[name] += 1

    def hedged(self, policy: str, event: str, gate: str | None = None) -> None:
        if gate is not None:
            self.held[gate] += 1

    def gate_changed(self, gate: Gate, state: str) -> None:
        self.opened[label(gate)] += state == "open"

    def limit_changed(self, policy: str, gate: Gate, limit: float) -> None:
        limit = limit if limit < math.inf else 0.0
        sums, (_, before) = self.limits.setdefault(label(gate), {}), self._latest.get(id(gate), (gate, 0.0))
        sums[int(self.events.now)] = next(reversed(sums.values()), 0.0) + limit - before
        self._latest[id(gate)] = gate, limit

    def gate_failed(self, gate: Gate, error: Exception) -> None:
        self.fault = self.fault or (label(gate), error)

    def retried(self, *details: Any, **more: Any) -> None:
        """Retries and waits show in the attempts that are sent."""

    waited = retried


class World:
    """What all processes share. It has its own time and its own gates, so real drivers can run beside it."""

    def __init__(self, policy: Policy, model: Model, draw: Callable[[], float], has_caller: bool) -> None:
        self.policy, self.model, self.events = policy, model, Events()
        self.tally = Tally(self.events)
        self.cost = 1.0  # of each attempt
        # By whether the attempt has made progress.
        self.timeouts = {progressed: next_timeout(policy, progressed=progressed) for progressed in (False, True)}
        self.host = Host(
            now=functools.partial(getattr, self.events, "now"),
            utc=lambda: _START_UTC + self.events.now,
            draw=draw,
            report=self.tally,
            has_caller=has_caller,
        )
        # By place in the policy: for a gate that lives on a server, the one stand-in that all processes see.
        self.shared = {place: _stand_in(gate) for place, gate in policy.gates.items()}

    def policy_for_process(self) -> Policy:
        gates = [self.shared[place] or _fresh_copy(gate) for place, gate in self.policy.gates.items()]
        for gate in gates:
            keep_time(gate, self.host.now)
        return with_gates(self.policy, gates) if gates else self.policy


def _stand_in(gate: Gate | AsyncLimiter) -> Gate | None:
    if isinstance(gate, Gate) and (stand_in := gate.simulated()) is not None:
        stand_in.per_group = gate.per_group
        return stand_in
    return None


def _fresh_copy(gate: Gate | AsyncLimiter) -> Gate:
    return copy.copy(gate) if isinstance(gate, Gate) else TokenBucket(gate.max_rate / gate.time_period, gate.max_rate)
