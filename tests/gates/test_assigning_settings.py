"""Assigning a setting is as giving it to the constructor, and takes effect for those who already wait."""

import asyncio
import math
from datetime import timedelta

import pytest

from holdoff import (
    CircuitBreaker,
    ConcurrencyLimit,
    GrpcBudget,
    RetryBudget,
    RetryQueue,
    SharedGrpcBudget,
    SharedRetryBudget,
    SharedTokenBucket,
    TokenBucket,
    retry,
)
from tests.support import Flaky, Handler, policy, virtual

# A gate, its setting, a good value, what that is read as, and a bad value.
SETTINGS = [
    (TokenBucket, "rate", "5/s", 5, 0),
    (TokenBucket, "rate", "120/min", 2, "fast"),
    (TokenBucket, "burst", "3", 3, math.nan),
    (ConcurrencyLimit, "limit", "4", 4, 0),
    (ConcurrencyLimit, "per_group", "true", True, "perhaps"),
    (CircuitBreaker, "failure_rate", "25%", 0.25, 2),
    (CircuitBreaker, "min_calls", "5", 5, 1.5),
    (CircuitBreaker, "window", "2m", 120, -1),
    (CircuitBreaker, "open_for", timedelta(seconds=3), 3, None),
    (CircuitBreaker, "probes", "2", 2, 0),
    (RetryBudget, "ratio", "10%", 0.1, 20),
    (RetryBudget, "floor", "60/min", 1, -1),
    (RetryBudget, "window", "1m", 60, 0),
    (GrpcBudget, "max_tokens", "20", 20, 0),
    (GrpcBudget, "token_ratio", 0.12345, 0.123, math.inf),
    (SharedTokenBucket, "rate", "5/s", 5, 0),
    (SharedTokenBucket, "fallback", "2/s", 2, -1),
    (SharedTokenBucket, "timeout", "1s", 1, "soon"),
    (SharedRetryBudget, "ratio", "10%", 0.1, 20),
    (SharedGrpcBudget, "max_tokens", "20", 20, 0),
]


@pytest.fixture
def make(tmp_path):
    def make(kind):
        server = {"url": f"unix://{tmp_path}/absent.sock", "name": "api"} if "Shared" in kind.__name__ else {}
        return kind(1, **server)

    return make


@pytest.mark.parametrize(("kind", "setting", "value", "read_as"), [row[:4] for row in SETTINGS])
def test_an_assigned_value_is_parsed(make, kind, setting, value, read_as):
    setattr(gate := make(kind), setting, value)
    assert getattr(gate, setting) == read_as


@pytest.mark.parametrize(
    ("kind", "setting", "value"),
    [
        *((kind, setting, bad) for kind, setting, *_, bad in SETTINGS),
        (SharedTokenBucket, "url", "no URL"),
        (SharedTokenBucket, "key", "two words"),
    ],
)
def test_a_bad_value_is_refused_by_name_and_changes_nothing(make, kind, setting, value):
    before = getattr(gate := make(kind), setting)
    with pytest.raises(ValueError, match=setting):
        setattr(gate, setting, value)
    assert getattr(gate, setting) == before


def test_calls_keep_to_a_rate_that_was_assigned_as_text(clock):
    bucket = TokenBucket(1)
    call = retry(policy(bucket))(clock.now)
    call()
    bucket.rate = "5/s"
    assert [call(), call()] == pytest.approx([0.2, 0.4])


def test_time_before_a_new_rate_earns_at_the_old_one(clock):
    bucket = TokenBucket(1, burst=100)
    assert bucket.try_acquire(100)
    clock.advance(2)
    bucket.rate = 50
    assert (bucket.try_acquire(3), bucket.try_acquire(2)) == (False, True)


def test_a_smaller_burst_caps_what_was_saved_up(clock):
    bucket = TokenBucket(1, burst=10)
    assert bucket.try_acquire()
    bucket.burst = 2
    assert [bucket.try_acquire() for _ in range(3)] == [True, True, False]


async def as_calls(under, handler, items):
    await asyncio.gather(*map(retry(under)(handler), items))


async def in_a_queue(under, handler, items):
    async with RetryQueue(under, handler) as queue:
        for item in items:
            queue.add(item)


@pytest.mark.parametrize("send", [as_calls, in_a_queue])
@pytest.mark.parametrize(
    ("kind", "old", "setting", "new", "starts"),
    [
        (ConcurrencyLimit, 1, "limit", 3, [0, 5, 5]),
        (TokenBucket, 0.1, "rate", 1, [0, 5.5, 6.5]),  # half a token was earned by the change
        (TokenBucket, 0.1, "rate", 0.01, [0, 55, 155]),
    ],
    ids=["a higher limit", "a higher rate", "a lower rate"],
)
@virtual
async def test_a_new_setting_reaches_those_who_wait(clock, send, kind, old, setting, new, starts):
    gate, handler = kind(old), Handler(clock, 1000)
    asyncio.get_running_loop().call_later(5, setattr, gate, setting, new)
    await send(policy(gate), handler, "abc")
    assert [at for _, at in handler.starts] == pytest.approx(starts, abs=0.02)


def test_a_breaker_that_is_open_takes_a_shorter_open_for(clock):
    breaker = CircuitBreaker(min_calls=1, open_for="1h")
    with pytest.raises(ConnectionError):
        retry(policy(breaker, retries=0))(Flaky(ConnectionError))()
    breaker.open_for = "5s"
    clock.advance(5)
    assert breaker.state == "half_open"
