"""A token bucket, as a gate and alone."""

import math

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.gates.limiter import BURST_DOC, RATE_DOC, Bucket, burst_size, check_tokens
from holdoff.gates.protocol import Answer, Request
from holdoff.gates.tokens import Tokens


def _new_tokens(bucket: "TokenBucket") -> Tokens:
    return Tokens(bucket.rate, bucket.burst, bucket.weighted, bucket.pause_on_hint)


@attrs.define(eq=False, field_transformer=values.settings)
class TokenBucket(Bucket):
    """Allows `rate` tokens a second, and `burst` at once. It starts full, and belongs to no thread or loop."""

    rate: float = attrs.field(converter=values.positive_rate, metadata={"doc": RATE_DOC})
    burst: float = attrs.field(default=1, converter=burst_size, metadata={"doc": BURST_DOC})

    _tokens: Tokens = attrs.field(init=False, repr=False, default=attrs.Factory(_new_tokens, takes_self=True))

    def admit(self, request: Request, now: float) -> Answer:
        return self._tokens.take(request, now)

    def withdraw(self, request: Request, now: float) -> None:
        self._tokens.leave(request, now)

    def expect(self, request: Request, due: float | None, now: float) -> None:
        self._tokens.expect(request, due, now)

    def retuned(self, now: float) -> None:
        tokens = self._tokens
        tokens.weighted, tokens.wants_outcome = self.weighted, self.pause_on_hint  # type: ignore[misc]
        tokens.retune(self.rate, self.burst, now)

    def is_idle(self, now: float) -> bool:
        return self._tokens.is_full(now)

    def try_acquire(self, n: float = 1, *, now: float | None = None) -> bool:
        """Take `n` tokens if they are free now."""
        check_tokens(n)
        return n <= self.burst and not self._take(n, now, on_credit=False)

    def reserve(self, n: float = 1, *, now: float | None = None) -> float:
        """Take `n` tokens, and return the seconds to wait before using them."""
        check_tokens(n, self.burst)
        return self._take(n, now, on_credit=True)

    def _take(self, n: float, now: float | None, on_credit: bool) -> float:
        if now is not None and not math.isfinite(now):
            raise ValueError(f"now: {now} is not a time")
        take = self._tokens.take_at_once
        return self._lock.run(lambda now: take(n, clock.current.now() if now is None else now, on_credit), now)


def pause(bucket: TokenBucket, until: float, now: float) -> None:
    """Hold everyone back, as a hint does. Needs the bucket's lock."""
    bucket._tokens.pause(until, now)
