"""All that the engine is given by a driver: its surroundings, and the ways in which drivers differ on purpose."""

from collections.abc import Callable, Hashable
from typing import Protocol

from holdoff.core.decision import Decision
from holdoff.core.mutable_state import MutableState
from holdoff.gates.protocol import Gate, Request


class Reporter(Protocol):
    """Hears what the engine did: `holdoff.telemetry`, or a simulation's tally. Never called under the gates' lock."""

    def retried(self, policy: str, retry: Decision | MutableState, subject: Hashable = None) -> None: ...

    def gave_up(self, policy: str, decision: Decision, subject: Hashable = None, is_awaited: bool = False) -> None: ...

    def held_back(self, policy: str, gate: Gate, request: Request) -> None: ...

    def waited(self, policy: str, gate: Gate, seconds: float) -> None: ...

    def hedged(self, policy: str, event: str, gate: str | None = None) -> None: ...

    def gate_changed(self, gate: Gate, state: str) -> None: ...

    def limit_changed(self, policy: str, gate: Gate, limit: float) -> None: ...

    def gate_failed(self, gate: Gate, error: Exception) -> None: ...


class Host:
    """`now` is read under the gates' lock, so that the time never goes back when threads race for one."""

    def __init__(
        self,
        *,
        now: Callable[[], float],
        utc: Callable[[], float],
        draw: Callable[[], float],
        report: Reporter,
        has_caller: bool,
        queues: bool = True,
    ) -> None:
        self.now, self.utc, self.draw = now, utc, draw
        self.report = report
        # Someone waits for the result, as for a call. A refusal then gives up, and does so before the backoff if it
        # can, and the deadline runs from the call. Otherwise a refusal is a wait, and it runs from the first attempt.
        self.has_caller = has_caller
        # It takes a place in a gate's line. Otherwise it polls, since its work may be taken up by another replica.
        self.queues = queues
