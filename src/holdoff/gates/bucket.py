"""A token bucket.

A token is taken only at the moment when it is used. So a waiter that leaves has cost nothing, and waiters that a
stalled loop wakes together still go one token apart.
"""

import math
from collections.abc import Awaitable, Generator
from typing import Any

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.gates.limiter import BURST_DOC, RATE_DOC, READY, Limiter, burst_size, check_tokens
from holdoff.gates.line import Line
from holdoff.gates.protocol import Answer, Outcome, Permit, Request

_ROUNDING = 1e-9  # of a token: ten tenths make a whole one
# Timers fire late. While anyone waits, the bucket holds this much more, or a fast rate could not be reached.
_CATCH_UP_SECONDS = 0.01


class _Reservation(Request):
    """The place of a `reserve` that came behind waiters. It never asks again."""


class _Tokens(Permit):
    """A bucket's counts, and the permit for every token."""

    __slots__ = ("balance", "burst", "line", "pollers", "rate", "stamp", "unclaimed")
    wants_outcome = False

    def __init__(self, bucket: "TokenBucket") -> None:
        self.rate, self.burst = bucket.rate, bucket.burst
        self.balance, self.stamp = 0.0, -math.inf  # the tokens at that time; below 0 after a `reserve`
        self.line, self.pollers = Line(), Line()  # pollers are behind everyone in the line
        # The first in line left while its token was there, so anyone may have it. Or else callers whose time-outs
        # are shorter than a turn of their loop would each leave before they could be woken.
        self.unclaimed = False

    def take_free(self, n: float, now: float) -> bool:
        """The short cut: take tokens that are there, and that nobody waits for."""
        balance = self.balance + (now - self.stamp) * self.rate
        if balance >= n and now >= self.stamp and not self.line:
            self.balance, self.stamp = (balance if balance < self.burst else self.burst) - n, now
            return True
        return False

    def take_in_turn(self, request: Request, now: float) -> Answer:
        line = self.line if request.queues else self.pollers
        if self.stamp > now + 1e-3 and not self.line:  # a test has changed clocks: start full on the new one
            self.stamp = -math.inf
        self.refill(now)
        place = line.get(request)
        is_turn = place is not None and (place is self.line.first() or line.is_due(place, now))
        is_free = not self.line and (place is None or not line.is_overtaken(place))  # none is kept for a poller
        if (is_turn or is_free or self.unclaimed) and self.holds(request.cost):
            self.balance, self.unclaimed = self.balance - request.cost, False
            if place is not None and place is not line.first():
                self.line.drop_absent(now)
                self.pollers.drop_absent(now)
            line.serve(request)
            self.move_up()
            return self
        place = line.join(request)
        ahead = line.ahead_of(place) + (0.0 if request.queues else self.line.wanted)
        return line.come_back(place, (ahead + request.cost - self.balance) / self.rate, now)

    def take_at_once(self, n: float, now: float, on_credit: bool) -> float:
        """Seconds until `n` tokens are free. They are taken if that is 0, or on credit."""
        self.refill(now)
        self.line.drop_absent(now)
        self.move_up()
        if self.balance >= self.line.wanted + n - _ROUNDING:
            self.balance -= n
            return 0.0
        wait = (self.line.wanted + n - self.balance) / self.rate
        if on_credit and self.line:
            reservation = _Reservation()
            reservation.cost = n
            self.line.join_for(reservation, now + wait)
        elif on_credit:
            self.balance -= n
        return wait

    def leave(self, request: Request, now: float) -> None:
        self.refill(now)
        if (first := self.line.first()) is not None and first.request is request and self.holds(request.cost):
            self.unclaimed = len(self.line) > 1
        (self.line if request.queues else self.pollers).leave(request)
        self.move_up()

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        if outcome is None:
            self.balance = min(self.balance + request.cost, self.burst)
            self.move_up()

    def refill(self, now: float) -> None:
        if now > self.stamp:
            first = self.line.first()  # which may want more than a burst that has been lowered since
            most = max(self.burst, first.request.cost) + self.rate * _CATCH_UP_SECONDS if first else self.burst
            self.balance, self.stamp = min(self.balance + (now - self.stamp) * self.rate, most), now

    def holds(self, n: float) -> bool:
        return self.balance >= n - _ROUNDING - self.rate * math.ulp(self.stamp)

    def move_up(self) -> None:
        """Wake the first in line if its tokens will be there before it comes back."""
        while (first := self.line.first()) is not None and isinstance(first.request, _Reservation):
            # Its caller cannot be told to go sooner, so nobody else may have the token of that time.
            full_when_due = self.burst - (first.due - self.stamp) * self.rate
            self.balance = min(self.balance, full_when_due) - first.request.cost
            self.line.leave(first.request)
        if first is not None and self.stamp + (first.request.cost - self.balance) / self.rate < first.due - 1e-5:
            first.request.wake()


class _Later:
    """`bucket.acquire()`, not begun until it is awaited."""

    def __init__(self, bucket: "TokenBucket") -> None:
        self._bucket = bucket

    def __await__(self) -> Generator[Any, None, None]:
        return self._bucket.acquire().__await__()


@attrs.define(eq=False, field_transformer=values.settings)
class TokenBucket(Limiter):
    """Allows `rate` tokens a second, and `burst` at once. It starts full, and belongs to no thread or loop."""

    rate: float = attrs.field(converter=values.positive_rate, metadata={"doc": RATE_DOC})
    burst: float = attrs.field(default=1, converter=burst_size, metadata={"doc": BURST_DOC})

    _tokens: _Tokens = attrs.field(init=False, repr=False, default=attrs.Factory(_Tokens, takes_self=True))

    def admit(self, request: Request, now: float) -> Answer:
        tokens = self._tokens
        if not tokens.pollers and tokens.take_free(request.cost, now):
            return tokens
        return tokens.take_in_turn(request, now)

    def withdraw(self, request: Request, now: float) -> None:
        self._tokens.leave(request, now)

    def retuned(self, now: float) -> None:
        tokens = self._tokens
        if tokens.stamp > -math.inf:
            tokens.refill(now)  # the time so far earns at the old rate
        tokens.rate, tokens.burst, tokens.balance = self.rate, self.burst, min(tokens.balance, self.burst)
        tokens.move_up()

    def is_idle(self, now: float) -> bool:
        tokens = self._tokens
        return not tokens.line and tokens.balance + abs(now - tokens.stamp) * self.rate >= self.burst

    def try_acquire(self, n: float = 1, *, now: float | None = None) -> bool:
        """Take `n` tokens if they are free now."""
        check_tokens(n)
        return n <= self.burst and not self._take(n, now, on_credit=False)

    def reserve(self, n: float = 1, *, now: float | None = None) -> float:
        """Take `n` tokens, and return the seconds to wait before using them."""
        check_tokens(n, self.burst)
        return self._take(n, now, on_credit=True)

    def __aenter__(self) -> Awaitable[None]:
        # Cheaper than `Lock.run`, and as safe: `take_free` calls nothing, so nothing interrupts it half way.
        lock = self._lock
        mutex = lock.mutex
        try:
            mutex.acquire()
            return (
                READY if lock.successor is None and self._tokens.take_free(1.0, clock.current.now()) else _Later(self)
            )
        finally:
            try:  # noqa: SIM105
                mutex.release()
            except RuntimeError:  # interrupted while it waited for the lock
                pass
            if lock.deferred:
                lock.run_deferred()

    def _take(self, n: float, now: float | None, on_credit: bool) -> float:
        if now is not None and not math.isfinite(now):
            raise ValueError(f"now: {now} is not a time")
        take = self._tokens.take_at_once
        return self._lock.run(lambda now: take(n, clock.current.now() if now is None else now, on_credit), now)
