"""Simulated drivers. Decisions come from the real step and the real gates, asked in the real drivers' order.

`Calls` follows `drivers/run.py`, and `Queue` follows `drivers/worker.py`. Tests hold them to that, attempt by attempt.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from holdoff.analysis.simulate.agenda import Agenda
from holdoff.analysis.simulate.models import ROUNDING, Model
from holdoff.core.decision import DONE, RETRY, Decision
from holdoff.core.events import Progress
from holdoff.core.failure import Failure
from holdoff.core.gate import Gate
from holdoff.core.policy import Policy, give_up
from holdoff.core.state import State
from holdoff.drivers.passage import health
from holdoff.drivers.run import FRESH, SUCCEEDED
from holdoff.drivers.waiting import Line, begin_wait
from holdoff.drivers.watchdog import timed_out
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.budget import ASK_AGAIN_SECONDS, Budget
from holdoff.gates.concurrency import ConcurrencyLimit


@attrs.define(eq=False)
class Client:
    index: int
    group: int
    state: State = FRESH
    second: int = 0  # in which the attempt in flight started
    failure: Failure | None = None  # with which it will end
    has_slot: bool = False
    ticket: object = None  # the breaker's
    wait: int | None = None  # which wait for a gate it is in
    held_by: tuple[Gate, ...] = ()  # the gates that have held back its next attempt


@attrs.define
class Tally:
    """What one policy did, over all processes."""

    sent: Counter[int] = attrs.Factory(Counter)  # attempts, by the second in which they started
    served: Counter[int] = attrs.Factory(Counter)  # the same, for those that succeeded
    failed: Counter[int] = attrs.Factory(Counter)
    took: list[float] = attrs.Factory(list)  # from arrival to success
    give_ups: Counter[str] = attrs.Factory(Counter)  # by rule
    held: Counter[str] = attrs.Factory(Counter)  # attempts that were delayed or refused, by gate
    breaker_opened: int = 0

    @property
    def ended(self) -> int:
        return len(self.took) + self.give_ups.total()

    def breaker_changed(self, gate: str, state: str) -> None:
        self.breaker_opened += state == "open"


@attrs.frozen
class World:
    """What all processes share."""

    policy: Policy
    model: Model
    agenda: Agenda
    tally: Tally
    draw: Callable[[], float]  # for jitter


class Process:
    """One set of gates, and what every driver does between letting an attempt through and hearing how it ended."""

    def __init__(self, world: World, gates: Mapping[str, Any]) -> None:
        self._policy, self._model, self._agenda, self._tally = world.policy, world.model, world.agenda, world.tally
        self._draw = world.draw
        self._limiter: TokenBucket | None = gates.get("limiter")
        self._budget: Budget | None = gates.get("budget")
        self._breaker: CircuitBreaker | None = gates.get("breaker")
        self._slots: ConcurrencyLimit | None = gates.get("concurrency")

    def due(self, client: Client) -> None:
        """The client has arrived, or its backoff is over."""
        raise NotImplementedError

    def _settled(self, client: Client) -> None:
        """An attempt is over, and the policy has decided."""
        raise NotImplementedError

    def _claim_slot(self, client: Client, granted: Callable[[Client], object]) -> bool:
        if self._slots is None or client.has_slot:
            return True
        client.has_slot = True  # or a place in line for one
        if self._slots._enter(self._group(client), client, lambda: self._soon(granted, client)):
            return True
        self._held(client, self._slots)
        return False

    def _refusing_breaker(self, client: Client) -> CircuitBreaker | None:
        if self._breaker is None:
            return None
        client.ticket = self._breaker._enter()
        return self._breaker if client.ticket is None else None

    def _with_token(self, client: Client, proceed: Callable[[Client], object]) -> None:
        now = self._agenda.now
        if self._limiter is not None and (wait := self._limiter.reserve(now=now)):
            self._held(client, self._limiter)
            self._agenda.at(now + wait, proceed, client)
        else:
            proceed(client)

    def _too_late(self, client: Client) -> bool:
        """Gives up on a retry that would start after a deadline."""
        if self._policy._has_deadline and client.state.decision.action is RETRY:
            client.state = self._policy._expire(client.state, self._agenda.now)
        return client.state.decision.final

    def _send(self, client: Client) -> None:
        policy, now = self._policy, self._agenda.now
        if client.state is FRESH and policy._has_deadline:
            client.state = State(since=now)
        lasts, failure, progress_after = self._model.attempt(client.index, client.state.counted + 1, now)
        if policy.attempt_timeout is not None and policy.attempt_timeout <= lasts:
            lasts, failure = policy.attempt_timeout, timed_out("attempt", policy.attempt_timeout)
        if policy.progress_timeout is not None and policy.progress_timeout < min(lasts, progress_after):
            lasts, failure = policy.progress_timeout, timed_out("progress", policy.progress_timeout)
        client.second, client.failure, client.held_by = int(now + ROUNDING), failure, ()
        self._tally.sent[client.second] += 1
        if progress_after <= lasts:
            self._agenda.at(now + progress_after, self._progress, client)
        self._agenda.at(now + lasts, self._finish, client)

    def _progress(self, client: Client) -> None:
        now = self._agenda.now
        client.state, _ = self._policy.step(client.state, Progress(client.state.counted + 1), now)
        self._model.progressed(client.index, now)
        if self._breaker is not None and client.ticket is not None and self._breaker.state != "closed":
            self._breaker._leave(client.ticket, True)
            client.ticket = None

    def _finish(self, client: Client) -> None:
        state, now = client.state, self._agenda.now
        if client.failure is None:
            client.state = SUCCEEDED
            self._tally.served[client.second] += 1
        else:
            client.state = self._policy._fail(state, client.failure, state.counted + 1, now, self._draw())
            self._tally.failed[client.second] += 1
            self._model.failed(client.index, now)
        self._leave_gates(client, health(client.state.decision))
        self._settled(client)

    def _retry_or_end(self, client: Client) -> None:
        decision, now = client.state.decision, self._agenda.now
        if decision.retry_at is not None:
            self._agenda.at(decision.retry_at, self.due, client)
            return
        self._leave_gates(client)
        if decision.action is DONE:
            self._tally.took.append(now - self._model.arrivals[client.index])
        else:
            self._tally.give_ups[decision.rule or ""] += 1
        self._model.ended(client.index, now, succeeded=decision.action is DONE)

    def _leave_gates(self, client: Client, healthy: bool | None = None) -> None:
        if self._budget is not None and healthy is not None:
            self._budget._answered(healthy)
        if self._breaker is not None and client.ticket is not None:
            self._breaker._leave(client.ticket, healthy)
        if self._slots is not None and client.has_slot:
            self._slots._leave(self._group(client), client)
        client.ticket, client.has_slot = None, False

    def _group(self, client: Client) -> int | None:
        return client.group if self._slots is not None and self._slots.per_group else None

    def _held(self, client: Client, gate: Gate) -> None:
        if gate not in client.held_by:
            client.held_by += (gate,)
            self._tally.held[gate._label()] += 1

    def _soon(self, action: Callable[[Client], object], client: Client) -> None:
        self._agenda.at(self._agenda.now, action, client)


class Calls(Process):
    """Each client is a call of its own. When a budget or a breaker refuses, it gives up."""

    def due(self, client: Client) -> None:
        if not self._claim_slot(client, self.due):
            return
        if breaker := self._refusing_breaker(client):
            self._refuse(client, breaker)
        else:
            self._with_token(client, self._start)

    def _start(self, client: Client) -> None:
        if self._too_late(client):
            self._retry_or_end(client)
            return
        if self._budget is not None and not client.state.counted:
            self._budget._requested()
        self._send(client)

    def _settled(self, client: Client) -> None:
        if gate := self._against_retry(client.state.decision):
            self._refuse(client, gate)
        else:
            self._retry_or_end(client)

    def _against_retry(self, decision: Decision) -> Gate | None:
        """Gates judge a retry before its wait."""
        if decision.action is not RETRY:
            return None
        if self._breaker is not None and self._breaker._open_for_another() > (decision.delay or 0.0):
            return self._breaker
        return None if self._budget is None or self._budget._allow() else self._budget

    def _refuse(self, client: Client, gate: Gate) -> None:
        self._held(client, gate)
        client.state = give_up(client.state, gate._label())
        self._retry_or_end(client)


class Queue(Process):
    """Clients are the items of one `RetryQueue`. When a gate refuses, they wait, and that costs no retry."""

    def __init__(self, world: World, gates: Mapping[str, Any], workers: int | None) -> None:
        super().__init__(world, gates)
        self._idle = math.inf if workers is None else workers
        self._ready: deque[Client] = deque()
        self._lines: dict[Gate, Line[Client]] = {}
        self._dealing = False

    def due(self, client: Client) -> None:
        self._ready.append(client)
        self._deal()

    def _granted(self, client: Client) -> None:
        self._ready.appendleft(client)
        self._deal()

    def _deal(self) -> None:
        """Hand ready clients to idle workers. One that a gate turns back frees its worker within this loop."""
        if self._dealing:
            return
        self._dealing = True
        while self._ready and self._idle:
            self._idle -= 1
            self._admit(self._ready.popleft())
        self._dealing = False

    def _free_worker(self) -> None:
        self._idle += 1
        self._deal()

    def _admit(self, client: Client) -> None:
        is_retry = client.state.counted > 0
        if self._too_late(client):
            self._settled(client)
        elif not self._claim_slot(client, self._granted):
            self._free_worker()
        elif breaker := self._refusing_breaker(client):
            self._hold(client, breaker, breaker._ask_again_in())
        elif self._budget is not None and is_retry and not self._budget._allow(patient=True):
            self._hold(client, self._budget, ASK_AGAIN_SECONDS)
        else:
            if self._budget is not None and not is_retry:
                self._budget._requested()
            self._with_token(client, self._start)

    def _start(self, client: Client) -> None:
        if self._too_late(client):
            self._settled(client)
        else:
            self._send(client)

    def _settled(self, client: Client) -> None:
        self._retry_or_end(client)
        self._free_worker()

    def _hold(self, client: Client, gate: Gate, ask_again_in: float) -> None:
        self._held(client, gate)
        self._leave_gates(client)
        if gate not in self._lines:
            self._lines[gate] = Line(self._wake, self._agenda.call_later)
        begin_wait(client)
        self._lines[gate].add(client, ask_again_in)
        if client.state.counted and (cutoff := self._policy._cutoff(client.state)) is not None:
            self._agenda.at(cutoff, self._wake_if_still_waiting, (client, client.wait))
        self._free_worker()

    def _wake(self, client: Client) -> None:
        client.wait = None
        self._soon(self.due, client)

    def _wake_if_still_waiting(self, place: tuple[Client, int | None]) -> None:
        client, wait = place
        if client.wait == wait:
            self._wake(client)
