"""A hedged attempt: several sends, each with its own permits, of which one decides. The step sees only that one.

A driver starts `sends[0]`, and then, until the race is `decided`:

    at `due`               calls `launch`, and starts the send that it returns, if any
    when a send ends       calls `succeeded` or `failed`
    when one gets so far that the others are of no use, calls `commit`

It then cancels the others, calls `close` once they have ended, and tells the execution what the deciding send did.
"""

from math import inf
from typing import Any

from holdoff.core.failure import Failure, first_hint
from holdoff.core.gate import label
from holdoff.core.policy import plan_of
from holdoff.engine.admission import Admission
from holdoff.engine.execution import Execution
from holdoff.gates.hedge import Hedge, learn
from holdoff.gates.protocol import Wait, groups_of

_LOOK_FOR_REPLY_SECONDS = 0.002  # from a shared gate's server


class Send:
    """The first send of an attempt, or a copy. `value` and `error` are the driver's own."""

    __slots__ = ("admission", "error", "failure", "number", "value")

    def __init__(self, number: int, admission: Admission) -> None:
        self.number, self.admission = number, admission  # from 0
        self.failure: Failure | None = None
        self.value: Any = None
        self.error: BaseException | None = None


def is_hedged(execution: Execution) -> bool:
    """Whether the attempt that has just begun has passed a `Hedge`."""
    return isinstance(execution.policy.gates.get("hedge"), Hedge)


def _hedge_of(admission: Admission) -> Any:
    """The hedge that counts the attempt: the policy's own, or the copy for its group."""
    groups = groups_of(hedge := admission.policy.gates["hedge"])
    return groups.gate_for(admission.request.group) if groups else hedge


class Race:
    """Belongs to one thread or event loop at a time."""

    def __init__(self, execution: Execution, now: float) -> None:
        assert execution.admission is not None
        self._execution, self._began = execution, now
        self._hedge: Hedge = _hedge_of(execution.admission)
        delay = self._hedge.delay
        self._delay = inf if delay is None else delay
        self._as_grpc = self._hedge.on_failure == "grpc"
        left = execution.time_left(now)
        self._latest = inf if left is None else now + left  # no copy starts from then on
        self.sends = [Send(0, execution.admission)]
        self._running = self.sends.copy()
        self._failed: list[tuple[tuple[bool, bool, float, int], Send]] = []  # each with how much its failure tells
        self._asking: Admission | None = None  # for the next copy
        self._is_open = True  # to more copies
        self.decided: Send | None = None
        self.due = inf
        self._plan_copy(now + self._delay)

    def launch(self, now: float) -> Send | None:
        """The copy that is due, unless a gate holds it back. There are then no more."""
        first, report = self.sends[0].admission, self._execution.host.report
        if now >= self._latest or self._execution.is_stopped():
            self._send_no_more()
            return None
        admission = self._asking = self._asking or self._new_admission(first)
        if (answer := admission.ask()) is None:
            self.sends.append(copy := Send(len(self.sends), admission))
            self._running.append(copy)
            self._asking = None
            self._plan_copy(now + self._delay)
            report.hedged(first.policy.name, "sent")
            return copy
        if isinstance(answer, Wait) and answer.pending:  # the gate has not answered yet
            self._plan_copy(now + _LOOK_FOR_REPLY_SECONDS)
        else:
            report.hedged(first.policy.name, "held_back", label(admission.gate or self._hedge))
            self._send_no_more()
        return None

    def succeeded(self, send: Send, now: float) -> None:
        if self.decided is None:
            self._decide(send)
            learn(self._hedge, now - self._began)
            if send.number:
                self._execution.host.report.hedged(send.admission.policy.name, "won")

    commit = succeeded

    def failed(self, send: Send, failure: Failure, now: float) -> None:
        send.failure = failure
        if self.decided is not None:
            return None
        policy = send.admission.policy
        kind, hinted = plan_of(policy).matcher.kind(failure), first_hint(failure)
        is_retried = kind in plan_of(policy).by_kind
        if not is_retried and self._is_final(send, kind):
            return self._decide(send)
        self._running.remove(send)
        send.admission.release_after(kind, failure)
        # The step must hear of a server that says to stop or to wait. Otherwise gRPC gives the last failure.
        order = len(self._failed) if self._as_grpc else -send.number
        self._failed.append(((is_retried, hinted.no_retry, hinted.retry_after or 0.0, order), send))
        hint = hinted.retry_after
        if not is_retried or hinted.no_retry or (hint or 0.0) > (inf if policy.max_hint is None else policy.max_hint):
            return self._send_no_more()
        if self._as_grpc:
            return self._plan_copy(now + (hint or 0.0))
        return self._plan_copy(max(self.due, now + (hint or 0.0))) if self._running else self._send_no_more()

    def abandon(self, send: Send | None = None) -> None:
        """End it with no answer, as a cancel or a time-out does. That is charged to `send`, or else to the oldest."""
        if self.decided is None:
            self._decide(send or (self._running or self.sends)[0])

    def left(self, send: Send) -> None:
        """A send is no longer running. If it has lost, what it holds is given back."""
        if self.decided not in (None, send):
            send.admission.cancel()

    def close(self) -> None:
        """Safe to repeat. What the deciding send holds is the execution's to give back."""
        self.abandon()
        for send in self.sends:
            self.left(send)

    def _new_admission(self, first: Admission) -> Admission:
        # To a budget a copy is a retry. It never waits, so it gets no turn, and nothing meant for those who do.
        sent = first.request
        admission = Admission(first.policy, self._execution.host, sent.key, sent.group, sent.attempt + 1, sent.cost)
        admission.request.is_copy, admission.request.patient, admission.request.queues = True, False, False
        return admission

    def _stop_asking(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
            self._asking = None

    def _is_final(self, send: Send, kind: str) -> bool:
        """Whether a failure that is not retried ends the race. One that the race itself may have caused does not."""
        if self._as_grpc or kind == "success":
            return True
        return not send.number and kind != "success_on_retry"

    def _plan_copy(self, when: float) -> None:
        has_room = self._is_open and len(self.sends) <= self._hedge.copies
        self.due = when if has_room and when < self._latest else inf
        if self.due == inf:
            self._stop_asking()
            if not self._running:
                self._decide(max(self._failed, key=lambda failed: failed[0])[1])

    def _send_no_more(self) -> None:
        self._is_open = False
        self._plan_copy(inf)

    def _decide(self, send: Send) -> None:
        self.decided, self.due, self._execution.admission = send, inf, send.admission
        self._stop_asking()
