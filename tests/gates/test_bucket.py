"""The token bucket."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdoff import TokenBucket
from tests.support import virtual


def test_a_bucket_starts_full_and_refills_up_to_its_burst():
    bucket = TokenBucket(10, burst=3)
    assert [bucket.try_acquire(now=0) for _ in range(4)] == [True, True, True, False]
    assert [bucket.try_acquire(now=tenths / 10) for tenths in range(1, 50)] == [True] * 49
    assert [bucket.try_acquire(n, now=999) for n in (4, 2, 2, 1)] == [False, True, False, True]


def test_reserve_says_how_long_to_wait():
    bucket = TokenBucket("120/min", burst=2)
    assert [bucket.reserve(n, now=0) for n in (2, 1, 2)] == [0, 0.5, 1.5]
    with pytest.raises(ValueError, match="the burst is 2"):
        bucket.reserve(3)


@given(st.lists(st.floats(0, 5), min_size=1))
def test_a_stale_now_mints_nothing(times):
    bucket = TokenBucket(2, burst=3)
    assert sum(bucket.try_acquire(now=now) for now in times) <= 3 + 2 * (max(times) - times[0]) + 1e-6


async def take(bucket, served, name, clock):
    async with bucket:
        served.append((name, round(clock.now(), 6)))


@virtual
async def test_waiters_are_served_in_order_and_a_cancelled_one_gives_its_token_back(clock):
    bucket, served = TokenBucket(1), []
    tasks = {name: asyncio.create_task(take(bucket, served, name, clock)) for name in "abcdef"}
    await asyncio.sleep(0.5)
    tasks["b"].cancel()
    tasks["d"].cancel()
    await asyncio.sleep(0.1)
    await take(bucket, served, "g", clock)
    assert served == [("a", 0), ("c", 1), ("e", 2), ("f", 3), ("g", 4)]


@virtual
async def test_a_newcomer_does_not_overtake_a_waiter_that_the_loop_is_late_to_wake(clock):
    bucket, served = TokenBucket(1, burst=2), []
    tasks = [asyncio.create_task(take(bucket, served, name, clock)) for name in "abc"]
    await asyncio.sleep(0)
    clock.advance(10)
    await asyncio.gather(take(bucket, served, "d", clock), *tasks)
    assert [name for name, _ in served] == list("abcd")


def test_with_blocks_the_thread(clock):
    bucket = TokenBucket(4)
    for _ in range(5):
        with bucket:
            pass
    assert clock.now() == 1


def test_one_bucket_serves_many_threads_and_loops(switching_threads):
    bucket, times = TokenBucket(2000, burst=5), []

    async def in_loop():
        for _ in range(50):
            async with bucket:
                times.append(time.monotonic())

    def in_thread():
        for _ in range(50):
            with bucket:
                times.append(time.monotonic())

    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: job(), [in_thread, lambda: asyncio.run(in_loop())] * 4))
    assert len(times) == 400
    assert all(count <= 5 + 2000 * (at - began) + 1 for count, at in enumerate(sorted(times), 1))


@pytest.mark.parametrize(("rate", "expected"), [(10, [0, 0.55, 0.65, 0.75]), (0.1, [0, 5.5, 15.5, 25.5])])
@virtual
async def test_a_new_rate_reaches_those_who_are_waiting(clock, rate, expected):
    bucket, served = TokenBucket(1), []
    tasks = [asyncio.create_task(take(bucket, served, name, clock)) for name in "abcd"]
    await asyncio.sleep(0.5)
    bucket.rate = rate
    await asyncio.gather(*tasks)
    assert served == list(zip("abcd", expected, strict=True))


@virtual
async def test_entering_a_subclass_calls_its_acquire(clock):
    class Counting(TokenBucket):
        async def acquire(self, n=1):
            taken.append(n)
            await super().acquire(n)

    taken = []
    async with Counting(1):
        assert taken == [1]
