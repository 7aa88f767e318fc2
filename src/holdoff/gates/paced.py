"""The paced budget: while most attempts fail, first attempts are the probes, and retries wait.

A retry goes at once if its call fails alone, or if the service is up and nobody waits. Otherwise it needs a token, and
waits in line for one. Successes earn tokens, and a retry's success earns more than it cost, so the line drains faster
and faster. That slows down at either sign of overload: successes that take unusually long, or failures that are slow,
as time-outs are, since the server may then be working for callers who have left.

The constants are tuned on benchmarks/outcomes.
"""

from collections import OrderedDict
from math import inf
from typing import ClassVar

import attrs

from holdoff.core import values
from holdoff.gates.adapting import is_time_out
from holdoff.gates.protocol import Answer, Gate, Outcome, Permit, Refusal, Request, Wait

LEAST_PATIENCE, MOST_PATIENCE = 2.0, 10.0  # seconds that a retry waits beyond the end of its call's own backoffs
_QUICK = 0.5  # seconds. A failure that takes longer is slow.
_BRISK = 0.15  # seconds, which are never unusually long for a success
_MEMORY = 15.0  # seconds for which a failure counts
_UP, _UNKNOWN, _DOWN = 0.35, 0.3, 0.2  # shares of attempts that succeed
# The tokens for the success of a first attempt and of a retry: usually, after slow failures, and if it took long.
_EARNED, _EARNED_WARILY, _EARNED_LATE = (0.4, 2.0), (0.05, 1.05), (0.0, 0.5)
_HOLDING = Refusal(reason="holding")


class _Service:
    """What attempts have lately shown of the service."""

    def __init__(self) -> None:
        self.succeeded_at = self.failed_at = self.slow_at = self.down_at = -inf
        self.health = _UNKNOWN  # the share of recent attempts that succeeded
        self.usual = inf  # seconds that a success takes

    def is_slow(self, now: float) -> bool:
        return now - self.slow_at < _MEMORY

    def is_up(self, now: float) -> bool:
        return self.health >= _UP and not (self.is_slow(now) and now - self.down_at < _MEMORY)

    def earnings(self, took: float, now: float) -> tuple[float, float]:
        if took > max(_BRISK, (2 if self.is_slow(now) else 3) * self.usual):
            return _EARNED_LATE
        return _EARNED_WARILY if self.is_slow(now) else _EARNED

    def succeeded(self, took: float, has_backlog: bool, now: float) -> None:
        self.succeeded_at, self.health = now, 0.95 * self.health + 0.05
        if took < self.usual or not has_backlog:  # a backlog's own load must not come to look usual
            self.usual = took if self.usual == inf else 0.9 * self.usual + 0.1 * took

    def failed(self, is_slow: bool, running: int, now: float) -> None:
        """A failure tells less while many attempts run, since those that will succeed may only take longer."""
        self.failed_at, self.health = now, self.health * (1 - 1 / (20 + 2 * running))
        if is_slow:
            self.slow_at = now
        if self.health < _DOWN:
            self.down_at = now


class _Pass(Permit):
    __slots__ = ("_budget", "_is_paid")
    lasting = True

    def __init__(self, budget: "PacedBudget", is_paid: bool) -> None:
        self._budget, self._is_paid = budget, is_paid

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        self._budget._hear(request, outcome, self._is_paid, now)

    def progress(self, request: Request, now: float) -> None:
        self._budget._hear(request, Outcome(True), self._is_paid, now)


@attrs.define(eq=False, field_transformer=values.settings)
class PacedBudget(Gate):
    """Makes retries wait while most attempts fail, and lets them go as attempts succeed. Calls have one by default.

    A call that fails alone is never held, and no call gives up sooner than its own backoffs would have ended.
    """

    role: ClassVar[str] = "budget"

    burst: int = attrs.field(
        default=10, converter=values.positive_count, metadata={"doc": "Retries that may go before any has to wait."}
    )

    _service: _Service = attrs.field(init=False, repr=False, factory=_Service)
    _spent: float = attrs.field(init=False, repr=False, default=0.0)  # tokens, of the burst
    _line: OrderedDict[Request, float] = attrs.field(init=False, repr=False, factory=OrderedDict)  # and since when
    _served: set[Request] = attrs.field(init=False, repr=False, factory=set)  # given a token, and yet to come for it
    _running: OrderedDict[Request, None] = attrs.field(init=False, repr=False, factory=OrderedDict)  # oldest first
    _passed_at: float = attrs.field(init=False, repr=False, default=-inf)  # the latest attempt
    _overtaken_at: float = attrs.field(init=False, repr=False, default=-inf)  # the line, by a first attempt
    _crowded_at: float = attrs.field(init=False, repr=False, default=-inf)  # the line, by more than the burst
    _is_holding: bool = attrs.field(init=False, repr=False, default=False)  # as last reported

    def admit(self, request: Request, now: float) -> Answer:
        if request.is_copy and self._line:
            return _HOLDING
        if request.attempt == 1 and self._line:
            self._overtaken_at = now
        if request not in self._line and request not in self._served:
            if self._goes_free(request, now):
                return self._pass(request, now)
            self._join(request, now)
        self._serve(now, request)
        if request in self._served:
            self._served.remove(request)
            return self._pass(request, now, is_paid=True)
        return self._hold(request, now)

    def withdraw(self, request: Request, now: float) -> None:
        if request in self._served:
            self._served.remove(request)
            self._spent -= 1
        self._leave(request)
        self._serve(now)

    def retuned(self, now: float) -> None:
        self._serve(now)

    def is_idle(self, now: float) -> bool:
        return not (self._line or self._served) and now - self._service.failed_at >= _MEMORY

    def _goes_free(self, request: Request, now: float) -> bool:
        last, service = request.last, self._service
        if request.attempt == 1 or request.is_copy or (last is not None and last.is_healthy):
            return True
        if self._line:
            return False
        is_alone = last is not None and service.failed_at <= last.at and not (self._running or self._served)
        return is_alone or service.is_up(now)

    def _join(self, request: Request, now: float) -> None:
        last, service = request.last, self._service
        if self.is_idle(now) and now - self._passed_at >= _MEMORY:
            self._spent = 0.0
        self._line[request] = now
        if len(self._line) > self.burst:
            self._crowded_at = now
        if last is not None and is_time_out(last.failure):
            service.slow_at = max(service.slow_at, last.at)  # the attempt may have begun before there was a budget
        elif service.is_slow(now) and service.health >= _DOWN:
            self._line.move_to_end(request, last=False)  # only a part of the service hangs, and this is for another

    def _hold(self, request: Request, now: float) -> Answer:
        """The answer to a retry that has no token. Once it has waited its longest, it goes unless that is hopeless."""
        since = self._line[request]
        if now - since >= _QUICK - 1e-6 and not self._is_holding:
            self._report(request, is_holding=True)
        end = inf if request.last is None else request.last.backoffs_end(now)
        until, is_hopeless = self._outlook(since, end, now)
        if now >= until - 1e-6:
            self._leave(request)
            return _HOLDING if is_hopeless else self._pass(request, now)
        if request is next(iter(self._line)) or not request.queues:  # the first in line keeps the time for all
            until = min(until, self._probe_at(), now + _QUICK)
        if not request.queues:
            self._leave(request)
        return Wait(until - now, in_line=request.queues)

    def _outlook(self, since: float, end: float, now: float) -> tuple[float, bool]:
        """Until when a retry waits, if its call's backoffs are over at `end`, and whether it then gives up."""
        service, lately = self._service, now - LEAST_PATIENCE
        is_down = service.down_at >= min(since, lately)
        if service.is_slow(now):
            until = end + (MOST_PATIENCE if service.succeeded_at >= lately else LEAST_PATIENCE)
        else:
            outlasts_failures = bool(self._running) and now - next(iter(self._running)).started_at > _QUICK
            is_down = is_down and service.succeeded_at < min(since, lately) and not outlasts_failures
            drains = service.health > 0.5  # or else retries earn less than they cost, and the line may never end
            until = end + LEAST_PATIENCE if is_down else (end if drains else min(since, end)) + MOST_PATIENCE
        if is_down and max(service.succeeded_at, service.failed_at) < end:  # it may have come back unseen
            return end + MOST_PATIENCE if self._passed_at >= end else until, False
        return until, is_down and max(self._crowded_at, self._overtaken_at) >= since - _MEMORY  # a few are no storm

    def _probe_at(self) -> float:
        """When one retry goes free, if no attempt has been made by then. That is rare if new calls serve as probes."""
        is_cheap = self._passed_at - max(self._service.slow_at, self._overtaken_at) >= _MEMORY
        return self._passed_at + (_QUICK if is_cheap else 4.0)

    def _serve(self, now: float, asking: Request | None = None) -> None:
        """Hand out the tokens that there are, or a probe's if it is time."""
        line = self._line
        if line and self._spent > self.burst - 1 and now >= self._probe_at() - 1e-6:
            self._spent, self._passed_at = self.burst - 1, now
            # The call that is furthest on, in case it is only a late attempt that succeeds.
            line.move_to_end(max(line, key=lambda request: request.attempt), last=False)
        while line and self._spent <= self.burst - 1:
            self._leave(request := next(iter(line)))
            self._spent += 1
            self._served.add(request)
            if request is not asking:
                request.wake()
        self._spent = max(self._spent, 0.0)

    def _leave(self, request: Request) -> None:
        was_first = request is next(iter(self._line), None)
        self._line.pop(request, None)
        if was_first and self._line:
            next(iter(self._line)).wake()

    def _pass(self, request: Request, now: float, is_paid: bool = False) -> Permit:
        self._running[request], self._passed_at = None, now
        return _Pass(self, is_paid)

    def _hear(self, request: Request, outcome: Outcome | None, is_paid: bool, now: float) -> None:
        if request not in self._running:  # its progress has been heard of
            return
        del self._running[request]
        service, took = self._service, now - request.started_at
        if outcome is None:
            self._spent -= is_paid
        elif outcome.healthy:
            self._spent -= service.earnings(took, now)[request.attempt > 1]
            service.succeeded(took, bool(self._line), now)
        elif outcome.healthy is False and outcome.failure is not None:
            service.failed(is_slow := took > _QUICK or is_time_out(outcome.failure), len(self._running) if now - self._overtaken_at >= _MEMORY else 0, now)
            if is_slow and request.attempt == 1 and not service.is_up(now):  # many processes' bursts would add up
                self._spent = self.burst
        self._serve(now)
        if self._is_holding and outcome is not None and outcome.healthy and not self._line:
            self._report(request, is_holding=False)

    def _report(self, request: Request, is_holding: bool) -> None:
        self._is_holding = is_holding
        request.report(self, "holding" if is_holding else "released")
