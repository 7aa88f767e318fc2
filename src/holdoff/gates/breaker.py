"""A circuit breaker: closed until too many attempts fail, then open, then a few probes decide.

Each state is an object that is replaced on every change, so an attempt admitted before a change has no say after it.
"""

from typing import ClassVar

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.gates.protocol import LONGEST_MEMORY, Answer, Gate, Outcome, Permit, Refusal, Request
from holdoff.gates.recent import Recent


def failure_share(value: float | str) -> float:
    if not 0 < (result := values.share(value)) <= 1:
        raise ValueError(f"{values.shown(value)} is not a share above 0 and up to 1, such as 0.5 or 50%")
    return result


class _Closed(Permit):
    """A closed breaker, and the permit of every attempt that it admits."""

    __slots__ = ("breaker", "recent")

    def __init__(self, breaker: "CircuitBreaker") -> None:
        self.breaker, self.recent = breaker, Recent()  # failures are marked

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        if outcome is None or (healthy := outcome.healthy) is None:
            return
        breaker, recent = self.breaker, self.recent
        recent.add(now, breaker.window, not healthy)
        if recent.marked and breaker._state is self:
            recent.forget_old(now, breaker.window)
            if recent.events >= breaker.min_calls and recent.marked >= breaker.failure_rate * recent.events - 1e-9:
                breaker._change(_Open(breaker, now), request)


class _Open(Permit):
    """A breaker that is open or half open, and the permit of each probe."""

    __slots__ = ("breaker", "passed", "probed_at", "probes", "since")

    def __init__(self, breaker: "CircuitBreaker", since: float) -> None:
        self.breaker, self.since, self.probed_at, self.passed = breaker, since, since, 0
        self.probes: dict[Request, float] = {}  # those that are out, with when they left

    def open_for_another(self, now: float) -> float:
        return 0.0 if self.since > now else max(0.0, self.since + self.breaker.open_for - now)

    def admit(self, request: Request, now: float) -> Answer:
        breaker, left = self.breaker, self.open_for_another(now)
        # A probe that never reports back gives up its place after `open_for`, so none can wedge the breaker.
        out = sum(now - since < breaker.open_for for since in self.probes.values())
        if left or out >= max(1, breaker.probes - self.passed):
            return Refusal(left, "open", scope=None)
        self.probes[request] = self.probed_at = now
        return self

    def progress(self, request: Request, now: float) -> None:
        self.release(request, Outcome(healthy=True), now)  # a probe may go on for hours

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        breaker, was_out = self.breaker, self.probes.pop(request, None) is not None
        if outcome is None or outcome.healthy is None or not was_out or breaker._state is not self:
            return
        self.passed += outcome.healthy
        if not outcome.healthy:
            breaker._change(_Open(breaker, now), request)
        elif self.passed >= breaker.probes:
            breaker._change(_Closed(breaker), request)


@attrs.define(eq=False, field_transformer=values.settings)
class CircuitBreaker(Gate):
    """Opens when `failure_rate` of at least `min_calls` attempts in `window` have failed.

    After `open_for` it lets `probes` attempts through. It closes if all succeed, and opens again if one fails.
    Fatal failures are the caller's fault, and do not count.
    """

    role: ClassVar[str] = "breaker"
    refuses: ClassVar[bool] = True

    failure_rate: float = attrs.field(
        default=0.5, converter=failure_share, metadata={"doc": "The share of failed attempts that opens it."}
    )
    min_calls: int = attrs.field(
        default=20, converter=values.positive_count, metadata={"doc": "Attempts needed before the rate is judged."}
    )
    window: float = attrs.field(
        default=30.0, converter=values.positive_duration, metadata={"doc": "How long an attempt counts."}
    )
    open_for: float = attrs.field(
        default=10.0, converter=values.positive_duration, metadata={"doc": "How long it stays open before probing."}
    )
    probes: int = attrs.field(
        default=3, converter=values.positive_count, metadata={"doc": "Attempts that must succeed to close it."}
    )

    _state: _Closed | _Open = attrs.field(init=False, repr=False, default=attrs.Factory(_Closed, takes_self=True))

    @property
    def state(self) -> str:
        """`closed`, `open` or `half_open`."""
        if isinstance(state := self._state, _Closed):
            return "closed"
        return "open" if state.open_for_another(clock.current.now()) else "half_open"

    def admit(self, request: Request, now: float) -> Answer:
        state = self._state
        return state.admit(request, now) if type(state) is _Open else state

    def withdraw(self, request: Request, now: float) -> None:
        self._state.release(request, None, now)

    def is_idle(self, now: float) -> bool:
        if isinstance(state := self._state, _Open):
            return now - max(state.since + self.open_for, state.probed_at) >= LONGEST_MEMORY
        state.recent.forget_old(now, self.window)
        return not state.recent.events

    def _change(self, state: _Closed | _Open, request: Request) -> None:
        self._state = state
        request.report(self, "closed" if isinstance(state, _Closed) else "open")
