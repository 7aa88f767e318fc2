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

from holdoff.core.decision import DONE, GIVE_UP, Decision
from holdoff.core.failure import Failure
from holdoff.core.gate import label
from holdoff.core.mutable_state import MutableState
from holdoff.core.policy import PolicySource, count_failure, plan_of
from holdoff.engine.admission import SUCCESS, Admission, is_unready_poll, true_cost
from holdoff.engine.host import Host
from holdoff.engine.timeouts import Limit
from holdoff.gates.last import LastFailure
from holdoff.gates.protocol import Refusal, Wait


class Step(enum.Enum):
    START = enum.auto()
    BACK_OFF = enum.auto()
    FINISHED = enum.auto()


START, BACK_OFF, FINISHED = Step
SUCCEEDED = Decision(DONE)
_OUT_OF_TIME = Failure("timeout:attempt", "the time ran out at a gate, so nothing was sent")
_TOO_LATE = Failure("timeout:attempt", "the time had already run out, so nothing was sent")


class Execution:
    """One key's work under a policy, from its first attempt to its end. It belongs to one thread or task at a time."""

    __slots__ = (
        "_failed_at", "_has_progressed", "_lateness", "admission", "cost", "decision", "group", "has_failed", "host",
        "is_awaited", "key", "latest_start", "lenders", "limit", "number", "plan", "policy", "sends_late", "source",
        "state", "subject",
    )  # fmt: skip

    def __init__(self, source: PolicySource, host: Host, key: Hashable = None, group: Hashable = None) -> None:
        self.source, self.host = source, host
        self.key, self.group, self.cost = key, group, 1.0
        self.subject = key  # what log lines call the work
        self.is_awaited = host.has_caller  # whether its last error reaches someone, and not only the log
        self.policy = policy = source.current
        self.plan = plan_of(policy)
        self.state = MutableState()
        self.number = 0  # of the current attempt, or else of the last
        self.limit: Limit | None = None
        self.latest_start = inf  # from then on, an attempt would miss a deadline or the limit
        self.sends_late = True  # whether a first attempt that has not waited is made even past that time
        self.lenders: tuple[Admission, ...] = ()  # the attempts around this work, whose slots it may borrow
        self.admission: Admission | None = None
        self.has_failed = False  # an attempt has just failed, and `next` has yet to say BACK_OFF
        self.decision: Decision | None = None  # how the work ended
        self._failed_at = -inf  # when the gates were last told of a failure
        self._lateness = 0.0  # seconds for which gates have held its retries, in all
        self._has_progressed = False

    def limit_to(self, limit: Limit) -> None:
        """Add a caller's time limit. Of several, the earliest holds."""
        self.limit = min(limit, self.limit or limit)

    def is_stopped(self) -> bool:
        """Whether its caller wants nothing more sent."""
        return False

    def next(self, now: float) -> Step | Wait | Refusal:
        if self.decision is not None:
            return FINISHED
        if self.has_failed:
            if (self.policy.gates or self.limit) and (step := self._foresee(now)) is not None:
                return step
            self.has_failed = False
            self.host.report.retried(self.policy.name, self.state, self.subject)
            return BACK_OFF

        state, policy = self.state, self.policy
        if policy is not self.source:
            policy = self.policy = self.source.current
            self.plan = plan_of(policy)
        if state.since is None and self.host.has_caller:
            state.since = now
        if self.plan.has_deadline or self.limit or self.latest_start < inf:
            self._find_latest_start()
            if now >= self.latest_start and (self.number or not self.sends_late):
                return self._run_out_of_time(now)
        if policy.gates or self.admission:
            if (answer := self._admission().ask()) is not None:
                return self._held_back(answer)
            if state.attempts and self.host.has_caller:
                self._lateness += max(0.0, now - state.now - state.delay)
        if state.since is None:
            state.since = now
            if self.plan.has_deadline:
                self._find_latest_start()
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
            self.state.progress, self._has_progressed = (self.number, now), True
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
            self.admission = None

    def failed(self, failure: Failure, now: float) -> None:
        final = count_failure(self.policy, self.state, failure, self.number, now, self.host.draw())
        if self.admission is not None:
            self.admission.release_after(self.state.kind, failure)
            self._failed_at = self.admission.released_at
            self.admission = None
        if final is None:
            self.has_failed = True
        else:
            self._finish(final)

    def give_up(self, rule: str, count: float | None = None, limit: float | None = None) -> Step:
        """End the work in a rule's name, on its last failure."""
        self._finish(self.state.give_up(rule, count, limit))
        return FINISHED

    def refuse(self, reason: str, advice: str = "") -> Step:
        """End the work in the name of the gate that holds it back."""
        gate = self._admission().gate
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

    def _find_latest_start(self) -> None:
        deadline = self.plan.cutoff(self.state.kind, self.state.since) if self.plan.has_deadline else inf
        self.latest_start = deadline if self.limit is None else min(deadline, self.limit.end)

    def _foresee(self, now: float) -> Step | Wait | Refusal | None:
        """Tell a caller at once, and not after the backoff, if the retry will not be made."""
        start = now + self.state.delay
        self.latest_start = inf if self.limit is None else self.limit.end  # the step has judged the deadlines
        if start >= self.latest_start:
            return self._run_out_of_time(start)
        if not (self.policy.gates and self.host.has_caller):
            return None
        answer = self._admission().ask_ahead(self.state.delay)
        return answer and self._held_back(answer)

    def _admission(self) -> Admission:
        """That of the next attempt."""
        if self.admission is None:
            attempt = self.number + 1
            self.admission = Admission(self.policy, self.host, self.key, self.group, attempt, self.cost, self.lenders)
        elif self.admission.policy is not self.policy:
            self.admission = self.admission.under(self.policy)
        else:
            return self.admission
        if (failure := (state := self.state).whole_failure) is not None and self.host.has_caller:
            is_healthy = self._has_progressed or is_unready_poll(state.kind, failure)
            at, due = max(state.now, self._failed_at), state.now + state.delay - self._lateness
            self.admission.request.last = LastFailure(self.policy, state, at, due, is_healthy)
        return self.admission

    def _held_back(self, answer: Wait | Refusal) -> Step | Wait | Refusal:
        self.sends_late = False
        return self.refuse(answer.reason) if isinstance(answer, Refusal) and self.host.has_caller else answer

    def _run_out_of_time(self, now: float) -> Step:
        state, (end, seconds, rule) = self.state, self.limit or (inf, inf, "deadline")
        if not self.number:
            state.whole_failure = _TOO_LATE if self.admission is None else _OUT_OF_TIME
        missed = self.plan.missed(state.kind, state.since, now)
        return self.give_up(*missed or (rule, now - end + seconds, seconds))

    def _finish(self, decision: Decision) -> None:
        self.decision = decision
        self.cancel()
        if decision.action is GIVE_UP:
            self.host.report.gave_up(self.policy.name, decision, self.subject, self.is_awaited)
