"""What every simulated driver does. Decisions come from the real step and the real gates."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from holdoff.analysis.simulate.gates import TokenLine
from holdoff.analysis.simulate.models import ROUNDING
from holdoff.analysis.simulate.world import World
from holdoff.core.decision import DONE, RETRY
from holdoff.core.events import Progress
from holdoff.core.failure import Failure
from holdoff.core.gate import Gate
from holdoff.core.state import State
from holdoff.drivers.passage import health
from holdoff.drivers.run import FRESH, SUCCEEDED
from holdoff.drivers.watchdog import timed_out
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.budget import Budget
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


class Process:
    """One set of gates, and what every driver does between letting an attempt through and hearing how it ended."""

    def __init__(self, world: World, gates: Mapping[str, Any]) -> None:
        self._policy, self._model, self._agenda, self._tally = world.policy, world.model, world.agenda, world.tally
        self._draw = world.draw
        self._tokens: TokenLine | None = gates.get("limiter")
        self._budget: Budget | None = gates.get("budget")
        self._breaker: CircuitBreaker | None = gates.get("breaker")
        self._slots: ConcurrencyLimit | None = gates.get("concurrency")

    def due(self, client: Client) -> None:
        """The client has arrived, or its backoff is over."""
        raise NotImplementedError

    def _start(self, client: Client) -> None:
        """It has passed every gate."""
        raise NotImplementedError

    def _out_of_time(self, client: Client) -> None:
        """Its deadline has come while it waits for a gate."""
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
        if not self._breaker._honours(client.ticket):
            client.ticket = self._breaker._enter()
        return self._breaker if client.ticket is None else None

    def _start_with_token(self, client: Client) -> None:
        if self._tokens is None or self._tokens.take(client, self._start):
            self._start(client)
        else:
            self._held(client, self._tokens.bucket)

    def _watch_deadline(self, client: Client) -> None:
        wait = client.wait
        if wait is not None and client.state.counted and (cutoff := self._policy._cutoff(client.state)) is not None:
            self._agenda.at(cutoff, lambda client: self._out_of_time(client) if client.wait == wait else None, client)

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
        self._leave_gates(client, True if state.progress else health(client.state.decision))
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
