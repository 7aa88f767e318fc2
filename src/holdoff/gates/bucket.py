"""A token bucket for many threads and loops.

A waiter takes its tokens at once, leaving the balance in debt, and sleeps until the debt ahead of it is paid.
So the order is first come, first served, and nobody depends on another thread or loop to be woken. When a
waiter is cancelled, each one behind it is moved up as it reaches the front.
"""

import contextlib
import math
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.gates.limiter import READY, Limiter

_SLACK = 1e-9  # of a token, for rounding: ten tenths make a whole one
RATE_DOC = "Tokens a second, or text such as 100/s or 600/min."
BURST_DOC = "Tokens that can be saved up, and spent at once."


def burst_size(value: float | str) -> float:
    if (result := values.number(value)) < 1:
        raise ValueError("must be at least 1")
    return result


@attrs.define(eq=False)
class _Waiter:
    tokens: float
    on_moved: Callable[[], object]
    due: float = 0.0

    def rearm(self) -> None:
        """Tell it, from any thread, that `due` has changed."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.on_moved()


class _Later:
    """`bucket.acquire()`, not begun until it is awaited."""

    def __init__(self, bucket: "TokenBucket") -> None:
        self._bucket = bucket

    def __await__(self) -> Generator[Any, None, None]:
        return self._bucket.acquire().__await__()


@attrs.define(eq=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class TokenBucket(Limiter):
    """Allows `rate` tokens a second, and `burst` at once. It starts full, and belongs to no thread or loop."""

    rate: float = attrs.field(converter=values.positive_rate, metadata={"doc": RATE_DOC})
    burst: float = attrs.field(default=1, converter=burst_size, metadata={"doc": BURST_DOC})

    _lock: threading.Lock = attrs.field(init=False, repr=False, factory=threading.Lock)
    _balance: float = attrs.field(init=False, repr=False, default=0.0)  # at `_stamp`; below 0 when in debt
    _stamp: float = attrs.field(init=False, repr=False, default=-math.inf)  # never goes back
    _waiters: OrderedDict[_Waiter, None] = attrs.field(init=False, repr=False, factory=OrderedDict)
    _owed: float = attrs.field(init=False, repr=False, default=0.0)  # the waiters' tokens, summed

    def try_acquire(self, n: float = 1, *, now: float | None = None) -> bool:
        """Take `n` tokens if they are free now."""
        self._check(n, now)
        with self._lock:
            return n <= self.burst and not self._take(n, clock.current.now() if now is None else now, False)

    def reserve(self, n: float = 1, *, now: float | None = None) -> float:
        """Take `n` tokens, and return the seconds to wait before using them."""
        self._check(n, now, self.burst)
        with self._lock:
            return self._take(n, clock.current.now() if now is None else now, True)

    async def acquire(self, n: float = 1) -> None:
        if n == 1 and self._grab():
            return
        import asyncio

        loop, timers = asyncio.get_running_loop(), list[clock.Timer]()
        served = loop.create_future()

        def serve(due: float) -> None:
            if not served.done() and due >= waiter.due:  # or else a later timer has been set
                served.set_result(None)

        def set_timer() -> None:
            if not served.done():
                due = waiter.due
                timers.append(clock.current.call_later(max(0.0, due - clock.current.now()), lambda: serve(due)))

        waiter = _Waiter(n, lambda: loop.call_soon_threadsafe(set_timer))
        refund = self._join(waiter)
        try:
            set_timer()
            await served
            refund = 0
        finally:
            self._leave(waiter, refund)
            for timer in timers:
                timer.cancel()

    def acquire_sync(self, n: float = 1) -> None:
        if not (n == 1 and self._grab()):
            self._acquire_by(math.inf, n)

    def _acquire_by(self, limit: float, n: float = 1) -> bool:
        moved = threading.Event()
        waiter = _Waiter(n, moved.set)
        refund = self._join(waiter)
        try:
            while clock.current.wait(moved, max(0.0, min(waiter.due, limit) - clock.current.now())):
                moved.clear()
            refund = 0 if waiter.due <= limit else refund
        finally:
            self._leave(waiter, refund)
        return not refund

    def __aenter__(self) -> Awaitable[None]:
        """The short cut for one free token. Anything else is left to `_take`."""
        now, lock = clock.current.now(), self._lock
        lock.acquire()  # cheaper than `with`
        try:
            balance = self._balance + (now - self._stamp) * self.rate
            if balance >= 1.0 and now >= self._stamp and not self._waiters:
                self._balance, self._stamp = (balance if balance < self.burst else self.burst) - 1.0, now
                return READY
        finally:
            lock.release()
        return _Later(self)

    def _grab(self) -> bool:
        return self.__aenter__() is READY

    def _has_free(self) -> bool:
        with self._lock:
            self._take(0.0, self._now(), False)
            return not self._waiters and self._balance >= 1 - _SLACK

    async def _poll(self) -> float:
        with self._lock:
            return self._take(1.0, self._now(), False)

    def _interval(self) -> float:
        return 1 / self.rate

    def _retune(self, other: Self) -> None:
        with self._lock:
            if self._stamp > -math.inf:
                self._take(0.0, clock.current.now(), False)  # time so far earns at the old rate
            Limiter._retune(self, other)
            self._balance = min(self._balance, self.burst)
            waiters, ahead = list(self._waiters), -self._owed - self._balance
            for waiter in waiters:
                ahead += waiter.tokens
                waiter.due = self._stamp + max(0.0, ahead) / self.rate
        for waiter in waiters:
            waiter.rearm()

    def _now(self) -> float:
        """Needs the lock."""
        now = clock.current.now()
        if self._stamp > now + 1e-3 and not self._waiters:  # a test has changed clocks: start full on the new one
            self._stamp = -math.inf
        return now

    def _take(self, n: float, now: float, on_credit: bool) -> float:
        """Seconds until `n` tokens are free. They are taken if that is 0, or on credit. Needs the lock."""
        balance = self._balance
        if now > self._stamp:
            balance += (now - self._stamp) * self.rate
            if balance > self.burst:
                balance = self.burst
            self._stamp = now
        if balance >= n - _SLACK:
            self._balance = balance - n
            return 0.0
        self._balance = balance - n if on_credit else balance
        return (n - balance) / self.rate

    def _join(self, waiter: _Waiter) -> float:
        self._check(waiter.tokens, None, self.burst)
        with self._lock:
            now = self._now()
            wait = self._take(waiter.tokens, now, True)
            waiter.due = now + wait
            self._waiters[waiter] = None
            self._owed += waiter.tokens
        clock.current.note_wait(wait)
        return waiter.tokens

    def _leave(self, waiter: _Waiter, refund: float) -> None:
        with self._lock:
            del self._waiters[waiter]
            self._owed = self._owed - waiter.tokens if self._waiters else 0.0
            self._balance = min(self._balance + refund, self.burst)
            if (first := next(iter(self._waiters), None)) is None:
                return
            due = self._stamp + (first.tokens - self._owed - self._balance) / self.rate
            if due > first.due - 1e-6:
                return
            first.due = due
        first.rearm()

    @staticmethod
    def _check(n: float, now: float | None, most: float = math.inf) -> None:
        if not n >= 0:
            raise ValueError(f"cannot take {n} tokens")
        if n > most:
            raise ValueError(f"cannot take {n} tokens at once: the burst is {most:g}")
        if now is not None and not math.isfinite(now):
            raise ValueError(f"now: {now} is not a time")
