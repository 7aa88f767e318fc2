"""An execution whose caller waits for it. Calls, `attempts`, streams and client adapters all use it:

try:
    while run.begin():          # or `await run.begin_async()`: does the waiting
        try:
            run.returned(work())
        except BaseException as error:
            run.raised(error)   # raises what must pass through
    return run.result()
finally:
    run.close()
"""

import sys
from collections.abc import Callable, Hashable
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import attrs

from holdoff import clock, loops, marks
from holdoff.core.decision import DONE, GIVE_UP, Decision
from holdoff.core.failure import Failure, FailureError
from holdoff.core.policy import Policy, PolicySource
from holdoff.drivers import hosts, within
from holdoff.drivers.arguments import check_hooks, refuse_async_limiter, refuse_awaitable, settle
from holdoff.drivers.raising import hides_cancellation, keep_in_sight, raise_as_it_was
from holdoff.engine.costs import cost_under
from holdoff.engine.execution import BACK_OFF, FINISHED, START, SUCCEEDED, Execution
from holdoff.gates.protocol import Wait
from holdoff.readers.exceptions import read_for

if TYPE_CHECKING:
    from holdoff.drivers.watchdog import Watchdog
    from holdoff.gates.stop import Stop

Hook = Callable[[Any, Decision], object]

_REJECTED = Failure("result:rejected", "the call returned a value that counts as a failure")
_STOPPED = Failure("stop:set", "the work was stopped while it waited for a gate, so nothing was sent")
_YIELD_EVERY = 32  # retries with no wait; a turn of the event loop costs more than the rest of a retry


def as_failure(verdict: Failure | bool | None) -> Failure | None:
    """What a `read_result` means."""
    return verdict if isinstance(verdict, Failure) else _REJECTED if verdict else None


class Options(NamedTuple):
    on_retry: Hook | None = None
    on_give_up: Hook | None = None
    recover: Callable[[Any], Any] | None = None
    read_result: Callable[[Any], Failure | bool | None] | None = None
    settle: Callable[[Any], float | None] | None = None
    fallback: Callable[[Any], Any] | None = None
    stop: "Stop | None" = None
    exposes: bool = False  # the attempt, to `current_attempt`


class Run(Execution):
    """Adds the waiting, the hooks and the caller's own exceptions to an execution."""

    __slots__ = (
        "_ambient", "_announced", "checks_requests", "last", "last_mark", "last_raised", "options", "stop", "veto",
        "watchdog",
    )  # fmt: skip

    def __init__(self, source: PolicySource, options: Options, key: Hashable = None, group: Hashable = None) -> None:
        Execution.__init__(self, source, hosts.CALL, key, group)
        self.options = options
        self.last: Any = None  # what the last attempt raised or returned
        self.last_raised = False
        self.last_mark = 0  # `marks.latest` when the attempt began
        self.watchdog: Watchdog | None = None
        self.stop = options.stop  # ends its waits
        if options.fallback is not None:
            self.is_awaited = False  # the caller will not see the error
        # Given the error or value, the name of the reason why this work cannot be sent again.
        # It is asked after a failure, and again after the backoff, in which a client may yet close a file.
        self.veto: Callable[[Any], str | None] | None = None
        self.checks_requests = True  # False for an adapter, whose veto knows more of its request
        self._announced = False
        self._ambient = sys.exception()  # what the caller was already handling

    def costing(self, cost: object) -> Self:
        self.cost = cost_under(self.policy, cost)
        return self

    def send_nothing_late(self) -> None:
        """Make no first attempt once `within` has run out. For a client, whose request would only time out."""
        self.first_can_be_late = within.apply_to(self)

    def begin(self) -> bool:
        """Wait until the next attempt may start. False once the work has ended."""
        if self.source is not self.policy:
            refuse_async_limiter(self.source.current)  # a reload can bring one
        if self.stop is not None or within.limits.get():
            self._heed_caller()
        while (step := self.next(clock.current.now() if self.needs_time else 0.0)) is not START:
            if step is BACK_OFF:
                delay = self.state.delay
                if self.options.on_retry is not None:
                    refuse_awaitable(self._call_hook(self.options.on_retry, self.state.retry()))
                    delay = self._backoff_left()
                if delay:
                    (self.stop or clock.current).sleep(delay)
                if self.veto is not None:
                    self._apply_veto(self.veto)
            elif step is FINISHED:
                if self.decision is not SUCCEEDED:
                    refuse_awaitable(self.announce())
                return False
            else:
                self._wait_at_gate(step, blocking=True)
            if self.stop is not None:
                self._heed_stop()
        self.last = None  # lets the failed attempt's frames go
        self.last_mark = marks.latest
        return True

    async def begin_async(self) -> bool:
        if self.stop is not None or within.limits.get():
            self._heed_caller()
        while (step := self.next(clock.current.now() if self.needs_time else 0.0)) is not START:
            if step is BACK_OFF:
                delay = self.state.delay
                if self.options.on_retry is not None:
                    await settle(self._call_hook(self.options.on_retry, self.state.retry()))
                    delay = self._backoff_left()
                if delay and self.stop is not None:
                    from holdoff.gates.waiting import sleep_unless

                    await sleep_unless(self.stop, delay)
                elif delay or not self.number % _YIELD_EVERY:
                    await clock.current.sleep_async(delay)
                if self.veto is not None:
                    self._apply_veto(self.veto)
            elif step is FINISHED:
                if (announced := self.announce()) is not None:
                    await settle(announced)
                return False
            else:
                await self._wait_at_gate(step, blocking=False)
            if self.stop is not None:
                self._heed_stop()
        self.last = None
        self.last_mark = marks.latest
        if self.policy.attempt_timeout or self.policy.progress_timeout or self.watchdog:
            self.start_watchdog()
        return True

    def starts_at_once(self) -> bool:
        """Begin the first attempt if that takes no waiting. If not, `begin` goes on from here."""
        if (step := self.next(clock.current.now())) is START:
            self.last_mark = marks.latest
        elif isinstance(step, Wait):
            self.take_over(self.admission, step, self.state.since)
        return step is START

    @property
    def timeout(self) -> float | None:
        """How long an attempt that starts now should take at most."""
        return self.policy.attempt_timeout if self.latest_start == inf else self.time_left(clock.current.now())

    def catch_up(self) -> None:
        """Take an attempt that has gone ahead of its gates through them, late."""
        assert self.admission is not None
        while (wait := self.admission.ask_late()) is not None and clock.current.now() < self.latest_start:
            if self.is_stopped():
                break
            self._wait_at_gate(wait, blocking=True)
        self.start(clock.current.now())

    def start_watchdog(self) -> "Watchdog":
        if self.watchdog is None:
            self.watchdog = _new_watchdog(self.policy)
        self.watchdog.start(self.policy)
        return self.watchdog

    def made_progress(self) -> None:
        if self.state.progress is None:
            self.progress(clock.current.now())
            if self.watchdog is not None:
                self.watchdog.progress()

    def returned(self, value: Any) -> None:
        self.last, self.last_raised = value, False
        if self.watchdog is not None:
            self.watchdog.release()
        if self.options.read_result is None or not (failure := self.options.read_result(value)):
            if self.options.settle is not None and (cost := self.options.settle(value)) is not None:
                self.settle(cost)
            return self.succeeded()
        self.failed(failure := failure if isinstance(failure, Failure) else _REJECTED, clock.current.now())
        self._check_request(failure)
        return None if self.veto is None else self._apply_veto(self.veto)

    def raised(self, error: BaseException, ran_for: float | None = None) -> None:
        """Count what the attempt raised. What is never retried is raised again at once."""
        if self.watchdog is not None:
            error = self.watchdog.release(error) or error
        if not isinstance(error, Exception) or (
            error.__context__ is not None and hides_cancellation(error, self._ambient)
        ):
            raise_as_it_was(error)
        self.last, self.last_raised = error, True
        try:
            failure = read_for(error, self.policy, marks.since(self.last_mark))
            failure = failure if ran_for is None else attrs.evolve(failure, ran_for=ran_for)
            self.failed(failure, clock.current.now())
        except BaseException as fault:
            keep_in_sight(error, fault)
            raise
        self._check_request(failure)
        if self.veto is not None:
            self._apply_veto(self.veto)

    def announce(self) -> object:
        """Tell of a give-up, once. Returns what `on_give_up` returned, which may need awaiting."""
        if self.watchdog is not None:
            self.watchdog.close()
        decision = self.decision
        if decision is None or decision.action is not GIVE_UP or self._announced:
            return None
        self._announced = True
        # There is no error of the caller's own if nothing was sent, or if it was let go for a postponed attempt.
        if not self.number or (self.last_raised and self.last is None):
            assert decision.failure is not None
            self.last, self.last_raised = FailureError(decision.failure), True
        if self.last_raised:
            marks.mark(self.last, self.policy.name, decision)
        return self._call_hook(self.options.on_give_up, decision) if self.options.on_give_up else None

    def result(self) -> Any:
        """What the caller gets once the work has ended: its own last value or exception."""
        last, self.last, decision = self.last, None, self.decision
        if decision is SUCCEEDED or decision is None:
            return last
        if decision.action is DONE:
            return self.options.recover(last) if self.options.recover else None if self.last_raised else last
        if self.options.fallback is not None:
            try:
                return self.options.fallback(last)
            except Exception as fault:
                keep_in_sight(last, fault)
                raise
            finally:
                del last
        if self.last_raised:
            try:
                raise_as_it_was(last)
            finally:
                del last  # its traceback holds this frame
        return last

    @property
    def has_stand_in(self) -> bool:
        """Whether `result` is what `recover` or `fallback` returns, which may need awaiting."""
        if (decision := self.decision) is None or decision is SUCCEEDED:
            return False
        return (self.options.recover if decision.action is DONE else self.options.fallback) is not None

    def is_stopped(self) -> bool:
        return self.stop is not None and self.stop.is_set

    def close(self) -> None:
        """Give back whatever is still held."""
        self.cancel()
        if self.watchdog is not None:
            self.watchdog.close()

    def _heed_caller(self) -> None:
        within.apply_to(self)
        if self.number:  # a first attempt is made even so, unless it has to wait
            self._heed_stop()

    def _heed_stop(self) -> None:
        if self.decision is None and self.stop is not None and self.stop.is_set:
            self.stop.check()
            if not self.number:
                self.state.whole_failure = _STOPPED
            self.give_up("stopped")

    def _wait_at_gate(self, wait: object, blocking: bool) -> Any:
        """Block for a gate's `Wait`, or return what to await. A call gets no `Refusal`, since that ends it."""
        from holdoff.gates.waiting import block, suspend  # a policy with no gates never pays for importing it

        assert self.admission is not None
        assert isinstance(wait, Wait)
        at_most = self.latest_start - clock.current.now()
        return (block if blocking else suspend)(self.admission, wait, at_most, self.stop)

    def _check_request(self, failure: Failure) -> None:
        if self.decision is None and self.policy.resend == "idempotent" and self.checks_requests:
            from holdoff.drivers.resending import refusal_after

            if rule := refusal_after(self.last, failure, self.state.kind):
                self.give_up(rule)

    def _apply_veto(self, veto: Callable[[Any], str | None]) -> None:
        if self.decision is None and (reason := veto(self.last)):
            self.give_up(reason)

    def _call_hook(self, hook: Hook, decision: Decision) -> object:
        try:
            return hook(self.last, decision)
        except Exception as fault:
            keep_in_sight(self.last, fault)
            raise

    def _backoff_left(self) -> float:
        """What is left of the backoff after a hook, whose time is part of it."""
        spent = clock.current.now() - self.state.now
        return max(0.0, self.state.delay - spent) if spent > 1e-6 else self.state.delay


def _new_watchdog(policy: Policy) -> "Watchdog":
    if loops.on_trio():
        from holdoff.drivers.trio_watchdog import TrioWatchdog

        return TrioWatchdog(policy)
    from holdoff.drivers.watchdog import Watchdog  # it imports asyncio

    return Watchdog(policy)


def runs(source: PolicySource, options: Options, group: Hashable, cost: float) -> Callable[[], Run]:
    """What makes each run of a block or a stream. A bad cost is refused now, and not when the first one begins."""
    if options.on_retry is not None or options.on_give_up is not None:
        check_hooks(on_retry=options.on_retry, on_give_up=options.on_give_up)
    if type(cost) is int and cost == 1:
        return lambda: Run(source, options, group=group)
    cost_under(source.current, cost)
    return lambda: Run(source, options, group=group).costing(cost)
