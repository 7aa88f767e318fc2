"""One piece of in-process work under a policy. Calls, `attempts`, streams and client adapters all use it:

while run.begin():          # or `await run.begin_async()`: waits, and passes the gates
    try:
        run.returned(work())
    except BaseException as error:
        run.raised(error)   # raises what must pass through
return run.result()
"""

import math
import sys
from collections.abc import Callable, Hashable
from random import random
from typing import TYPE_CHECKING, Any

import attrs

from holdoff import clock, telemetry
from holdoff.core import outcome
from holdoff.core.decision import DONE, GIVE_UP, RETRY, Decision
from holdoff.core.events import Progress
from holdoff.core.failure import Failure, FailureError
from holdoff.core.gate import Gate
from holdoff.core.ledger import Ledger
from holdoff.core.policy import Policy, PolicySource, give_up
from holdoff.core.state import State
from holdoff.drivers.arguments import refuse_awaitable, settle
from holdoff.drivers.raising import hides_cancellation, keep_in_sight, raise_as_it_was
from holdoff.readers.exceptions import read_for

if TYPE_CHECKING:
    from holdoff.drivers.passage import Passage
    from holdoff.drivers.watchdog import Watchdog
    from holdoff.gates.budget import Budget

Hook = Callable[[Any, Decision], object]

FRESH = State()
SUCCEEDED = State(decision=Decision(DONE))
_REJECTED = Failure("result:rejected", "the call returned a value that counts as a failure")
_YIELD_EVERY = 32  # retries with no wait; a turn of the event loop costs more than the rest of a retry


@attrs.frozen
class Options:
    on_retry: Hook | None = None
    on_give_up: Hook | None = None
    recover: Callable[[Any], Any] | None = None
    read_result: Callable[[Any], Failure | bool | None] | None = None
    # For adapters: given the error or value, the name of the reason why this work cannot be sent again.
    veto: Callable[[Any], str | None] | None = None
    subject: str | None = None  # what log lines call the work


class Run:
    """Belongs to one thread or task. `within` is a caller's own time limit for all attempts together."""

    # Defaults live on the class, so that making a Run costs little.
    _state = FRESH
    _ledger: Ledger | None = None  # set, and newer than `_state`, from a retried failure until `state` is asked for
    number = 0  # of the current attempt
    timeout: float | None = None  # how long it should take at most
    last: Any = None  # what the last attempt raised or returned
    last_raised = False
    marks = 0  # `outcome.marks` when the attempt began
    passage: "Passage | None" = None
    watchdog: "Watchdog | None" = None
    _progressed = 0
    _announced = False

    def __init__(
        self, source: PolicySource, options: Options, group: Hashable = None, within: float | None = None
    ) -> None:
        self.source, self.options, self.group = source, options, group
        self.policy = policy = source.current
        self._ambient = sys.exception()  # what the caller was already handling
        self._within = within
        self._until = math.inf if within is None else clock.current.now() + within
        # Then a retry is no more than a report and a sleep.
        self._only_sleeps = source is policy and policy._is_plain and within is None and options.on_retry is None

    @property
    def state(self) -> State:
        if self._ledger is not None:
            self._state, self._ledger = self._ledger.freeze(), None
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state, self._ledger = state, None

    def begin(self) -> bool:
        """Wait until the next attempt may start. False once the work has ended."""
        if self._only_sleeps and (ledger := self._ledger) is not None:
            telemetry.retried(self.policy.name, ledger, self.options.subject)
            if ledger.delay:
                clock.current.sleep(ledger.delay)
            self.number, self.last, self.marks = self.number + 1, None, outcome.marks
            return True
        if self._state is SUCCEEDED:
            return False
        if self.policy.gates and (budget := self._budget_to_ask()) and not budget._allow():
            self._refuse(budget)
        if (decision := self.state.decision).action is RETRY:
            telemetry.retried(self.policy.name, decision, self.options.subject)
            if self.options.on_retry:
                refuse_awaitable(self._call_hook(self.options.on_retry, decision))
                clock.current.sleep(self._wait_left())
            elif decision.delay:
                clock.current.sleep(decision.delay)
        elif decision.final:
            return self._end()
        policy = self.policy = self.source.current
        if policy.gates:
            passage = self._new_passage()
            try:
                if not passage.enter(self._latest_start()):
                    self._refuse(passage.breaker)
            except TimeoutError:
                self._run_out_of_time()
            except BaseException:
                self.close()
                raise
        return self._start(policy) or self._end()

    async def begin_async(self) -> bool:
        if self._only_sleeps and (ledger := self._ledger) is not None:
            telemetry.retried(self.policy.name, ledger, self.options.subject)
            if ledger.delay or not self.number % _YIELD_EVERY:
                await clock.current.sleep_async(ledger.delay)
            self.number, self.last, self.marks = self.number + 1, None, outcome.marks
            return True
        if self._state is SUCCEEDED:
            return False
        if self.policy.gates and (budget := self._budget_to_ask()) and not await budget._allow_async():
            self._refuse(budget)
        if (decision := self.state.decision).action is RETRY:
            telemetry.retried(self.policy.name, decision, self.options.subject)
            if self.options.on_retry:
                await settle(self._call_hook(self.options.on_retry, decision))
                await clock.current.sleep_async(self._wait_left())
            elif decision.delay or not self.number % _YIELD_EVERY:
                await clock.current.sleep_async(decision.delay or 0.0)
        elif decision.final:
            return await self._end_async()
        policy = self.policy = self.source.current
        if policy.gates:
            passage = self._new_passage()
            try:
                if not await passage.enter_async(self._latest_start()):
                    self._refuse(passage.breaker)
            except TimeoutError:
                self._run_out_of_time()
            except BaseException:
                self.close()
                raise
        if not self._start(policy):
            return await self._end_async()
        if policy.attempt_timeout or policy.progress_timeout or self.watchdog:
            self.start_watchdog()
        return True

    def start_watchdog(self) -> "Watchdog":
        if self.watchdog is None:
            from holdoff.drivers.watchdog import Watchdog

            self.watchdog = Watchdog()
        self.watchdog.start(self.policy.attempt_timeout, self.policy.progress_timeout)
        return self.watchdog

    def progress(self) -> None:
        if self._progressed == self.number:
            return
        self._progressed = self.number
        self.state, _ = self.policy.step(self.state, Progress(self.number), clock.current.now())
        if self.watchdog is not None:
            self.watchdog.progress()
        if self.passage is not None:
            self.passage.progress()

    def returned(self, value: Any) -> None:
        self.last, self.last_raised = value, False
        if self.watchdog is not None:
            self.watchdog.release()
        try:
            failure = self.options.read_result and self.options.read_result(value)
            if failure:
                self._failed(failure if isinstance(failure, Failure) else _REJECTED)
            else:
                self._state, self._ledger = SUCCEEDED, None
                self.close(healthy=True)
        except BaseException:
            self.close()
            raise

    def raised(self, error: BaseException, ran_for: float | None = None) -> None:
        """Count what the attempt raised. What is never retried is raised again at once."""
        if self.watchdog is not None:
            error = self.watchdog.release(error) or error
        try:
            if not isinstance(error, Exception):
                raise_as_it_was(error)
            if error.__context__ is not None and hides_cancellation(error, self._ambient):
                raise_as_it_was(error)
            self.last, self.last_raised = error, True
            failure = read_for(error, self.policy.classify._predicates, self.marks)
            self._failed(failure if ran_for is None else attrs.evolve(failure, ran_for=ran_for))
        except BaseException as fault:
            self.close()
            keep_in_sight(error, fault)
            raise

    def _failed(self, failure: Failure) -> None:
        ledger = self._ledger = self._ledger or Ledger(self._state)
        if final := self.policy._count(ledger, failure, self.number, clock.current.now(), random()):
            self.state = final
        if self.passage is not None:
            self.passage.leave_after(self.state.decision)
            self.passage = None
        if not final:
            if self.options.veto and (reason := self.options.veto(self.last)):
                self.state = give_up(self.state, reason)
            elif self._within is not None:
                self._check_callers_limit(ledger.now + ledger.delay)

    def announce(self) -> object:
        """Report the end of the work, once. Returns what `on_give_up` returned, which may need awaiting."""
        self.close()
        decision = self.state.decision
        if decision.action is not GIVE_UP or self._announced:
            return None
        self._announced = True
        if self.last_raised:
            outcome.mark(self.last, self.policy.name, decision)
        telemetry.gave_up(self.policy.name, decision, self.options.subject)
        return self._call_hook(self.options.on_give_up, decision) if self.options.on_give_up else None

    def result(self) -> Any:
        """What the caller gets once the work has ended: its own last value or exception."""
        last, self.last = self.last, None
        if self._state is SUCCEEDED:
            return last
        decision = self.state.decision
        if decision.action is GIVE_UP and self.last_raised:
            raise_as_it_was(last)
        if decision.action is DONE and decision.failure is not None:
            return self.options.recover(last) if self.options.recover else None if self.last_raised else last
        return last

    @property
    def recovers(self) -> bool:
        """Whether `result` is what `recover` returns, which may need awaiting."""
        return self.options.recover is not None and self.state.decision.kind == "success"

    def close(self, healthy: bool | None = None) -> None:
        """Give back whatever is still held."""
        if self.passage is not None:
            self.passage.leave(healthy)
            self.passage = None
        if self.watchdog is not None:
            self.watchdog.close()

    def _call_hook(self, hook: Hook, decision: Decision) -> object:
        try:
            return hook(self.last, decision)
        except Exception as fault:
            keep_in_sight(self.last, fault)
            raise

    def _new_passage(self) -> "Passage":
        from holdoff.drivers.passage import Passage  # a policy with no gates never pays for importing them

        self.passage = Passage(self.policy, self.group)
        return self.passage

    def _start(self, policy: Policy) -> bool:
        if policy._has_deadline or self._within is not None:
            now = clock.current.now()
            if self.state is FRESH:
                self.state = State(since=now)
            elif self.state.decision.action is RETRY:
                self.state = policy._expire(self.state, now)
                self._check_callers_limit(now)
            timeout, left = policy._timeout(self.state, now), max(0.0, self._until - now)
            self.timeout = timeout if left == math.inf or (timeout is not None and timeout < left) else left
        else:
            self.timeout = policy.attempt_timeout
        if self.state.decision.action is GIVE_UP:
            return False
        if self.passage is not None and not self.number:
            self.passage.dispatch_first()
        self.number, self.marks = self.number + 1, outcome.marks
        self.last = None  # lets the failed attempt's frames go
        return True

    def _end(self) -> bool:
        refuse_awaitable(self.announce())
        return False

    async def _end_async(self) -> bool:
        await settle(self.announce())
        return False

    def _wait_left(self) -> float:
        """The hook's time is part of the wait."""
        decision = self.state.decision
        left = (decision.retry_at or 0.0) - clock.current.now()
        return max(0.0, left) if left < (decision.delay or 0.0) - 1e-6 else decision.delay or 0.0

    def _check_callers_limit(self, start: float) -> None:
        if self._within is not None and start >= self._until and self.state.decision.action is RETRY:
            self.state = give_up(self.state, "deadline", start - self._until + self._within, float(self._within))

    def _budget_to_ask(self) -> "Budget | None":
        """Gates judge a retry before its wait, so that a caller who will be refused is told at once."""
        decision, breaker = self.state.decision, self.policy.gates.get("breaker")
        if decision.action is RETRY and breaker and breaker._open_for_another() > (decision.delay or 0.0):
            self._refuse(breaker)
        return self.policy.gates.get("budget") if self.state.decision.action is RETRY else None

    def _refuse(self, gate: Gate | None) -> None:
        assert gate is not None
        if self.passage is None:  # a passage reports its own refusals
            telemetry.refused(self.policy.name, gate._label())
        self._give_up(gate._label(), Failure("breaker:open", f"{gate._label()} is open, so nothing was sent"))

    def _latest_start(self) -> float:
        cutoff = self.policy._cutoff(self.state) if self.number else None
        return self._until if cutoff is None else min(cutoff, self._until)

    def _run_out_of_time(self) -> None:
        self.state = self.policy._expire(self.state, self._latest_start())
        if not self.state.decision.final:
            self._give_up("deadline", Failure("timeout:attempt", "the time ran out at a gate, so nothing was sent"))

    def _give_up(self, rule: str, if_nothing_was_sent: Failure) -> None:
        if not self.number:
            self.last, self.last_raised = FailureError(if_nothing_was_sent), True
            self.state = State(decision=Decision(failure=if_nothing_was_sent))
        self.state = give_up(self.state, rule)
