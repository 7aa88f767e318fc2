"""What all gates share."""

import math

import pytest

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, RetryBudget, TokenBucket
from holdoff.testing import VirtualClock
from tests.support import outcome, policy


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: TokenBucket(0),
        lambda: TokenBucket(math.nan),
        lambda: TokenBucket(1, burst=0),
        lambda: TokenBucket(1).reserve(-1),
        lambda: TokenBucket(1).try_acquire(math.nan),
        lambda: TokenBucket(1).try_acquire(now=math.inf),
        lambda: CircuitBreaker(failure_rate=50),
        lambda: ConcurrencyLimit(0),
        lambda: holdoff.GrpcBudget(max_tokens=1001),
    ],
)
def test_bad_values_are_refused(misuse):
    with pytest.raises(ValueError, match=r"rate|burst|cannot take|now|limit|max_tokens"):
        misuse()


def test_gates_that_outlive_a_virtual_clock_work_on_the_next():
    under = policy(TokenBucket(1), CircuitBreaker(min_calls=1, probes=1), RetryBudget(0, floor=1), retries=0)
    with VirtualClock(start=1e6):
        outcome(under, ConnectionError)
    with VirtualClock() as clock:
        assert (outcome(under, "ok"), clock.waits) == ((None, 1), [])
