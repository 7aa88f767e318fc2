"""The life of one key's work, between the step and a driver.

A driver calls `next`, and does what it says:

    START              Run an attempt. Tell of its `progress`, and then that it `succeeded` or `failed`.
    BACK_OFF           A retry has been decided. Wait for `state.delay`.
    Wait or Refusal    A gate holds the attempt back. Wait, but no later than `latest_start`.
    FINISHED           `decision` says how the work ended.

Then it calls `next` again. If it stops for any other reason, it calls `cancel`.
"""

import enum
from collections.abc import Hashable
from math import inf
from typing import NamedTuple

from holdoff.core.decision import DONE, GIVE_UP, Decision
from holdoff.core.failure import Failure
from holdoff.core.gate import label
from holdoff.core.mutable_state import MutableState
from holdoff.core.policy import PolicySource, count_failure, plan_of
from holdoff.engine.admission import SUCCESS, Admission
from holdoff.engine.costs import true_cost
from holdoff.engine.host import Host
from holdoff.gates.protocol import Refusal, Wait


class Step(enum.Enum):
    START = enum.auto()
    BACK_OFF = enum.auto()
    FINISHED = enum.auto()


START, BACK_OFF, FINISHED = Step
SUCCEEDED = Decision(DONE)
_OUT_OF_TIME = Failure("timeout:attempt", "the time ran out at a gate, so nothing was sent")
_TOO_LATE = Failure("timeout:attempt", "the time had already run out, so nothing was sent")


class _Limit(NamedTuple):
    end: float
    seconds: float
    rule: str


class Execution:
    """One key's work under a policy, from its first attempt to its end. It belongs to one thread or task at a time."""

    __slots__ = (
        "_answer", "_has_failed", "_is_ungated", "_limit", "admission", "cost", "decision", "first_can_be_late",
        "group", "host", "is_awaited", "key", "latest_start", "needs_time", "number", "plan", "policy", "source",
        "state", "subject",
    )  # fmt: skip

    def __init__(
        self,
        source: PolicySource,
        host: Host,
        key: Hashable = None,
        group: Hashable = None,
        state: MutableState | None = None,
    ) -> None:
        self.source, self.host = source, host
        self.key, self.group, self.cost = key, group, 1.0
        self.subject = key  # what log lines call the work
        self.is_awaited = host.has_caller  # so its last error reaches someone, and not only the log
        self.policy = policy = source.current
        self.plan = plan_of(policy)
        if state is not None:
            state.cutoff = self.plan.cutoff(state.kind, state.since)
        self.state = state = state or MutableState()
        self.number = state.attempts  # of the current attempt, or else of the last
        self.latest_start = inf  # from which the next attempt would miss a deadline
        self.decision: Decision | None = None  # once the work has ended
        self.admission: Admission | None = None
        self._has_failed = False  # and the retry has not been announced
        self.first_can_be_late = False  # or else the first attempt is made whatever the time
        self._answer: Wait | Refusal | None = None  # that the gates gave before there was an execution
        self._limit: _Limit | None = None
        self._is_ungated = source is policy and not policy.gates  # and has no time limit but the policy's own
        self.needs_time = not self._is_ungated or self.plan.has_deadline  # or else `next` may be given any

    def limit_to(self, seconds: float, began: float, rule: str = "deadline") -> None:
        """Add a caller's own time limit for all attempts together. Of several, the earliest holds."""
        if self._limit is None or began + seconds < self._limit.end:
            self._limit = _Limit(began + seconds, float(seconds), rule)
            self._is_ungated, self.needs_time = False, True

    def is_stopped(self) -> bool:
        """Whether its caller wants nothing more sent."""
        return False

    def take_over(self, admission: Admission | None, answer: Wait | Refusal | None, began: float | None) -> None:
        """Go on from a driver's short cut, which asked the gates and, if they had no `answer`, started an attempt."""
        self.admission, self.state.since = admission, began
        if answer is None:
            self.number = 1
            self.latest_start = inf if began is None else self.plan.cutoff(None, began)
        else:
            self._answer = answer

    def next(self, now: float) -> Step | Wait | Refusal:
        if self.decision is not None:
            return FINISHED
        if self._has_failed:
            if not self._is_ungated and (self.policy.gates or self._limit) and (step := self._foresee(now)) is not None:
                return step
            self._has_failed = False
            self.host.report.retried(self.policy.name, self.state, self.subject)
            return BACK_OFF
        state = self.state
        if self._is_ungated and now < state.cutoff and (self.number or not self.needs_time):
            self.latest_start = state.cutoff
            self.number += 1
            return START

        if (policy := self.policy) is not self.source:
            policy = self.policy = self.source.current
            self.plan = plan_of(policy)
        if state.since is None and self.host.has_caller:
            state.since = now
        self.latest_start = self.plan.cutoff(state.kind, state.since)
        if self._limit is not None:
            self.latest_start = min(self.latest_start, self._limit.end)
        if now >= self.latest_start and (self.number or self.first_can_be_late):
            return self._run_out_of_time(now)
        if (policy.gates or self.admission) and (answer := self._ask_gates()) is not None:
            return self._held_back(answer)
        return self.start(now)

    def start(self, now: float) -> Step:
        """Begin an attempt that has passed the gates."""
        if self.state.since is None:
            self.state.since = now
            self.latest_start = min(self.latest_start, self.plan.cutoff(None, now))
        self.number += 1
        return START

    def time_left(self, now: float) -> float | None:
        """How long an attempt that starts now should take at most."""
        timeout, left = self.policy.attempt_timeout, self.latest_start - now
        return timeout if left >= (timeout or inf) else left if left > 0 else 0.0

    def postpone(self) -> None:
        """The attempt has not begun after all. It gives its permits back, and will ask for them again."""
        self.number -= 1
        if self.admission is not None:
            self.admission.release(None)
            self.admission = None

    def progress(self, now: float) -> None:
        if self.state.progress is None:
            self.state.progress = self.number, now
            if self.admission is not None:
                self.admission.progress()

    def settle(self, cost: object) -> None:
        """The running attempt has learned its true cost. A retry still costs what was estimated."""
        cost = true_cost(cost)
        if self.admission is not None:
            self.admission.settle(cost)

    def succeeded(self) -> None:
        self.decision = SUCCEEDED
        if self.admission is not None:
            self.admission.release(SUCCESS)

    def failed(self, failure: Failure, now: float) -> None:
        final = count_failure(self.policy, self.state, failure, self.number, now, self.host.draw())
        if self.admission is not None:
            self.admission.release_after(self.state.kind, failure)
            self.admission = None
        if final is None:
            self._has_failed = True
        else:
            self._finish(final)

    def give_up(self, rule: str, count: float | None = None, limit: float | None = None) -> Step:
        """End the work in a rule's name, on its last failure."""
        self._finish(self.state.give_up(rule, count, limit))
        return FINISHED

    def refuse(self, reason: str, advice: str = "") -> Step:
        """End the work in the name of the gate that holds it back."""
        assert self.admission is not None
        gate = self.admission.gate
        assert gate is not None
        if not self.number:
            message = f"{label(gate)} is {reason}, so nothing was sent{advice}"
            self.state.whole_failure = Failure(f"{gate.role}:{reason}", message)
        return self.give_up(label(gate))

    def cancel(self) -> None:
        """Give back whatever is held. Safe to repeat."""
        if self.admission is not None:
            self.admission.cancel()
            self.admission = None

    def _foresee(self, now: float) -> Step | Wait | Refusal | None:
        """Tell a caller at once, and not after the backoff, if the retry will not be made."""
        start = now + self.state.delay
        self.latest_start = inf if self._limit is None else self._limit.end
        if start >= self.latest_start:
            return self._run_out_of_time(start)
        if not (self.policy.gates and self.host.has_caller):
            return None
        self.admission = self.admission or self._new_admission()
        answer = self.admission.ask_ahead(self.state.delay)
        return answer and self._held_back(answer)

    def _new_admission(self) -> Admission:
        admission = Admission(self.policy, self.host, self.key, self.group, self.number + 1)
        admission.cost = self.cost
        return admission

    def _ask_gates(self) -> Wait | Refusal | None:
        if self.admission is None:
            self.admission = self._new_admission()
        answer, self._answer = self._answer, None
        if self.admission.policy is not self.policy:
            self.admission.follow(self.policy)
            answer = None
        return answer or self.admission.ask()

    def _held_back(self, answer: Wait | Refusal) -> Step | Wait | Refusal:
        self.first_can_be_late = True
        return self.refuse(answer.reason) if isinstance(answer, Refusal) and self.host.has_caller else answer

    def _run_out_of_time(self, now: float) -> Step:
        state, (end, seconds, rule) = self.state, self._limit or (inf, inf, "deadline")
        if not self.number:
            state.whole_failure = _TOO_LATE if self.admission is None else _OUT_OF_TIME
        missed = self.plan.missed(state.kind, state.since, now)
        return self.give_up(*missed or (rule, now - end + seconds, seconds))

    def _finish(self, decision: Decision) -> None:
        self.decision = decision
        self.cancel()
        if decision.action is GIVE_UP:
            self.host.report.gave_up(self.policy.name, decision, self.subject, self.is_awaited)
