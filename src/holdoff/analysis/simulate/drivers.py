"""The order in which each driver asks the gates, and what it does when one refuses.

`Calls` follows `holdoff.drivers.run`, and `Queue` follows `holdoff.drivers.worker`. Tests hold them to the real
ones, attempt by attempt.
"""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from holdoff.analysis.simulate.process import Client, Process
from holdoff.analysis.simulate.world import World
from holdoff.core.decision import RETRY, Decision
from holdoff.core.gate import Gate
from holdoff.core.policy import give_up
from holdoff.drivers.waiting import Line, begin_wait
from holdoff.gates.budget import ASK_AGAIN_SECONDS


class Calls(Process):
    """Each client is a call of its own. When a budget or a breaker refuses, it gives up."""

    def due(self, client: Client) -> None:
        begin_wait(client)
        if self._claim_slot(client, self._with_slot):
            self._with_slot(client)
        self._watch_deadline(client)

    def _with_slot(self, client: Client) -> None:
        if client.wait is None:
            return  # the deadline came in the same instant as the slot
        if breaker := self._refusing_breaker(client):
            self._refuse(client, breaker)
        else:
            self._start_with_token(client)

    def _out_of_time(self, client: Client) -> None:
        if self._tokens is not None:
            self._tokens.leave(client)
        self._start(client)  # which finds it too late

    def _start(self, client: Client) -> None:
        client.wait = None
        if self._too_late(client):
            self._retry_or_end(client)
            return
        if breaker := self._refusing_breaker(client):
            self._refuse(client, breaker)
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
        client.state, client.wait = give_up(client.state, gate._label()), None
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
        if client.wait is not None:  # or its deadline came first
            client.wait = None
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
            begin_wait(client)
            self._watch_deadline(client)
            self._free_worker()
        elif breaker := self._refusing_breaker(client):
            self._hold(client, breaker, breaker._ask_again_in())
        elif self._budget is not None and is_retry and not self._budget._allow(patient=True):
            self._hold(client, self._budget, ASK_AGAIN_SECONDS)
        else:
            if self._budget is not None and not is_retry:
                self._budget._requested()
            self._start_with_token(client)

    def _start(self, client: Client) -> None:
        if self._too_late(client):
            self._settled(client)
        elif breaker := self._refusing_breaker(client):
            self._hold(client, breaker, breaker._ask_again_in())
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
        self._watch_deadline(client)
        self._free_worker()

    def _wake(self, client: Client) -> None:
        client.wait = None
        self._soon(self.due, client)

    def _out_of_time(self, client: Client) -> None:
        self._wake(client)  # a worker finds it too late
