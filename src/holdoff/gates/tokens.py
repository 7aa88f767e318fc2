"""The counts of a token bucket.

A token is taken only at the moment when it is used. So a waiter that leaves has cost nothing, and waiters that a
stalled loop wakes together still go one token apart.
"""

import math

from holdoff.gates.claims import Claims
from holdoff.gates.line import ROUNDING, Line
from holdoff.gates.protocol import Answer, Outcome, Permit, Request

# Timers fire late. While anyone waits, the bucket holds this much more, or a fast rate could not be reached.
_CATCH_UP_SECONDS = 0.01


class _Reservation(Request):
    """The place of a `reserve` that came behind waiters. It never asks again."""


class Tokens(Permit):
    """A bucket's counts, and the permit for every token."""

    __slots__ = (
        "balance", "burst", "claims", "line", "paused_until", "pollers", "rate", "stamp", "unclaimed", "wants_outcome",
        "weighted",
    )  # fmt: skip

    def __init__(self, rate: float, burst: float, weighted: bool, pause_on_hint: bool) -> None:
        self.rate, self.burst, self.weighted = rate, burst, weighted
        self.wants_outcome = pause_on_hint  # type: ignore[misc]
        self.balance, self.stamp = 0.0, -math.inf  # the tokens at that time; below 0 when they are owed
        self.paused_until = -math.inf
        self.line, self.pollers, self.claims = Line(), Line(), Claims()  # pollers are behind everyone in the line
        # The first in line left while its token was there, so anyone may have it. Or else callers whose time-outs
        # are shorter than a turn of their loop would each leave before they could be woken.
        self.unclaimed = False

    def wanted_by(self, request: Request) -> float:
        return request.cost if self.weighted else request.tokens

    def take_free(self, n: float, now: float) -> bool:
        """The short cut: take tokens that are there, and that nobody waits for."""
        balance = self.balance + (now - self.stamp) * self.rate
        if balance >= n and now >= self.stamp and not self.line and not self.claims:
            self.balance, self.stamp = (balance if balance < self.burst else self.burst) - n, now
            return True
        return False

    def take_in_turn(self, request: Request, now: float) -> Answer:
        line, claims, n = self.line if request.queues else self.pollers, self.claims, self.wanted_by(request)
        if self.stamp > now + 1e-3 and not self.line:  # a test has changed clocks: start full on the new one
            self.stamp = self.paused_until = -math.inf
        self.refill(now)
        place = line.get(request)
        is_turn = place is not None and (place is self.line.first() or line.is_due(place, now))
        is_free = not self.line and (place is None or not line.is_overtaken(place))  # none is kept for a poller
        needed = n if request.queues else min(n, self.burst)  # nothing is saved up for a poller, so it owes the rest
        claimed, soonest = claims.in_the_way(request, self.balance - needed, self.rate, now) if claims else (0.0, 0.0)
        if (is_turn or is_free or self.unclaimed or request in claims) and not claimed and self.holds(needed):
            self.balance, self.unclaimed = self.balance - n, False
            if place is not None and place is not line.first():
                self.line.drop_absent(now)
                self.pollers.drop_absent(now)
            line.serve(request, 0.0 if request in claims else n)  # whose turn has been counted
            self.move_up()
            return self
        if request in claims:  # it does not queue a second time
            seconds = max((claimed + n - self.balance) / self.rate, soonest, 1e-6)
            claims[request] = n, now + seconds
            return line.come_back(line.join(request, n), seconds, now)
        place = line.join(request, n)
        ahead = line.ahead_of(place) + (0.0 if request.queues else self.line.wanted)
        return line.come_back(place, max((claimed + ahead + needed - self.balance) / self.rate, soonest), now)

    def take_at_once(self, n: float, now: float, on_credit: bool) -> float:
        """Seconds until `n` tokens are free. They are taken if that is 0, or on credit."""
        self.refill(now)
        self.line.drop_absent(now)
        self.move_up()
        wanted = self.line.wanted + n
        wanted += self.claims.in_the_way(None, self.balance - wanted, self.rate, now)[0]
        if self.balance >= wanted - ROUNDING:
            self.balance -= n
            return 0.0
        wait = (wanted - self.balance) / self.rate
        if on_credit and self.line:
            self.line.join_for(_Reservation(), n, now + wait)
        elif on_credit:
            self.balance -= n
        return wait

    def leave(self, request: Request, now: float) -> None:
        self.refill(now)
        if (first := self.line.first()) is not None and first.request is request and self.holds(first.tokens):
            self.unclaimed = len(self.line) > 1
        (self.line if request.queues else self.pollers).leave(request)
        self.move_up()

    def expect(self, request: Request, due: float | None) -> None:
        if due is not None and request.queues:
            self.claims[request] = self.wanted_by(request), due
        elif self.claims.pop(request, None) is not None:
            self.move_up()

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        if outcome is None:
            self._add(self.wanted_by(request))
        elif outcome.hint and self.wants_outcome:
            self.pause(now + outcome.hint, now)

    def settle(self, request: Request, cost: float, now: float) -> None:
        if self.weighted:
            self.refill(now)
            self._add(request.cost - cost)

    def pause(self, until: float, now: float) -> None:
        """A pause is a debt that takes until then to pay off. So waiters come back one by one, at the rate."""
        self.refill(now)
        self.paused_until = max(self.paused_until, until)
        self._add(0.0)

    def retune(self, rate: float, burst: float, now: float) -> None:
        if self.stamp > -math.inf:
            self.refill(now)  # the time so far earns at the old rate
        self.balance += max(0.0, self.paused_until - now) * (self.rate - rate)  # a pause stays as long as it was
        self.rate, self.burst, self.balance = rate, burst, min(self.balance, burst)
        self.move_up()

    def is_full(self, now: float) -> bool:
        return not (self.line or self.claims) and self.balance + abs(now - self.stamp) * self.rate >= self.burst

    def refill(self, now: float) -> None:
        if now > self.stamp:
            first = self.line.first()  # which may want more than a burst that has been lowered since
            most = max(self.burst, first.tokens) + self.rate * _CATCH_UP_SECONDS if first else self.burst
            self.balance, self.stamp = min(self.balance + (now - self.stamp) * self.rate, most), now

    def holds(self, n: float) -> bool:
        return self.balance >= n - ROUNDING - self.rate * math.ulp(self.stamp)

    def move_up(self) -> None:
        """Wake the first in line if its tokens will be there before it comes back."""
        while (first := self.line.first()) is not None and isinstance(first.request, _Reservation):
            # Its caller cannot be told to go sooner, so nobody else may have the token of that time.
            full_when_due = self.burst - (first.due - self.stamp) * self.rate
            self.balance = min(self.balance, full_when_due) - first.tokens
            self.line.leave(first.request)
        if first is not None and self.stamp + (first.tokens - self.balance) / self.rate < first.due - 1e-5:
            first.request.wake()

    def _add(self, tokens: float) -> None:
        """Give tokens back, or take more. No refund shortens a pause."""
        most = self.burst
        if self.paused_until > self.stamp:
            most = (0.0 if self.weighted else 1.0) - (self.paused_until - self.stamp) * self.rate
        self.balance = min(self.balance + tokens, most)
        self.move_up()
