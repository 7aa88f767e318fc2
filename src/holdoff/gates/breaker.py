"""A circuit breaker: closed until too many attempts fail, then open, then a few probes decide."""

import threading
from collections.abc import Callable
from typing import ClassVar

import attrs

from holdoff import clock, telemetry
from holdoff.core import values
from holdoff.core.gate import Gate
from holdoff.gates.recent import Recent

_ASK_AGAIN_SECONDS = 0.1  # while probes are out


def failure_share(value: float | str) -> float:
    if not 0 < (result := values.share(value)) <= 1:
        raise ValueError(f"{values.shown(value)} is not a share above 0 and up to 1, such as 0.5 or 50%")
    return result


@attrs.define(eq=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class CircuitBreaker(Gate):
    """Opens when `failure_rate` of at least `min_calls` attempts in `window` have failed.

    After `open_for` it lets `probes` attempts through. It closes if all succeed, and opens again if one fails.
    Fatal failures are the caller's fault, and do not count.
    """

    role: ClassVar[str] = "breaker"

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

    # A simulation gives its copy another time, and keeps it quiet.
    _now: Callable[[], float] = attrs.field(init=False, repr=False, default=clock.now)
    _report: Callable[[str, str], object] = attrs.field(init=False, repr=False, default=telemetry.breaker_changed)
    _lock: threading.Lock = attrs.field(init=False, repr=False, factory=threading.Lock)
    # Failures are marked. It is replaced on every change of state, and doubles as the ticket of a closed
    # breaker, so an attempt admitted before a change has no say after it.
    _recent: Recent = attrs.field(init=False, repr=False, factory=Recent)
    _opened_at: float | None = attrs.field(init=False, repr=False, default=None)
    _probing: dict[object, float] = attrs.field(init=False, repr=False, factory=dict)  # ticket -> when it left
    _passed: int = attrs.field(init=False, repr=False, default=0)

    @property
    def state(self) -> str:
        """`closed`, `open` or `half_open`."""
        return "closed" if self._opened_at is None else "open" if self._open_for_another() else "half_open"

    def _open_for_another(self) -> float:
        opened_at, now = self._opened_at, self._now()
        return 0.0 if opened_at is None or opened_at > now else max(0.0, opened_at + self.open_for - now)

    def _ask_again_in(self) -> float:
        left = self._open_for_another()
        return max(left, 1e-3) if left else min(_ASK_AGAIN_SECONDS, self.open_for)  # a rounding error is no wait

    def _enter(self) -> object | None:
        """A ticket for one attempt, or None if it is refused."""
        with self._lock:
            if self._opened_at is None:
                return self._recent
            if self._open_for_another():
                return None
            # A probe that never reports back gives up its place after `open_for`, so none can wedge the breaker.
            now = self._now()
            out = sum(now - left < self.open_for for left in self._probing.values())
            if out >= max(1, self.probes - self._passed):
                return None
            ticket = object()
            self._probing[ticket] = now
            return ticket

    def _honours(self, ticket: object) -> bool:
        """Whether the breaker has stayed as it was since it gave out the ticket."""
        return ticket is self._recent or ticket in self._probing

    def _leave(self, ticket: object, healthy: bool | None) -> None:
        """Hand a ticket back. None is no verdict: the attempt was cancelled, or failed by its own fault."""
        with self._lock:
            was_probe = self._probing.pop(ticket, None) is not None
            if healthy is None or not (was_probe or ticket is self._recent):
                return
            now, recent = self._now(), self._recent
            if was_probe:
                self._passed += healthy
                if healthy and self._passed < self.probes:
                    return
            else:
                recent.add(now, self.window, marked=not healthy)
                if recent.events < self.min_calls or recent.marked < self.failure_rate * recent.events - 1e-9:
                    return
            closes = was_probe and healthy
            self._opened_at, self._recent, self._probing, self._passed = (None if closes else now, Recent(), {}, 0)
        self._report(self._label(), "closed" if closes else "open")
