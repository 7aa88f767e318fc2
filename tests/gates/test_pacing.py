"""A bucket keeps to its rate, neither above nor far below, whatever its waiters and their loops do."""

import asyncio
import contextlib

import pytest

from holdoff import RetryQueue, TokenBucket, retry
from tests.gates.pace import largest_burst
from tests.isolation import isolated
from tests.support import policy, virtual

RATE = 50


async def alone(bucket, work, count):
    async def one():
        async with bucket:
            await work()

    await asyncio.gather(*(one() for _ in range(count)))


async def as_calls(bucket, work, count):
    call = retry(policy(bucket))(work)
    await asyncio.gather(*(call() for _ in range(count)))


async def in_a_queue(bucket, work, count):
    async with RetryQueue(policy(bucket), work) as queue:
        for item in range(count):
            queue.add(item)


@pytest.mark.parametrize("burst", [1, 5])
@pytest.mark.parametrize("send", [alone, as_calls, in_a_queue])
@virtual
async def test_after_a_stall_waiters_leave_at_the_rate(clock, send, burst):
    times = []

    async def work(item=None):
        times.append(clock.now())

    asyncio.get_running_loop().call_later(0.11, clock.advance, 2)
    await send(TokenBucket(RATE, burst), work, 200)
    assert largest_burst(times, RATE) <= burst + 0.01 * RATE + 1e-6
    assert (len(times), times[-1] <= 2 + 200 / RATE) == (200, True)


@virtual
async def test_callers_who_come_after_a_stall_do_not_add_to_the_burst(clock):
    bucket, times = TokenBucket(RATE, burst=5), []

    async def work():
        times.append(clock.now())

    early = asyncio.create_task(alone(bucket, work, 10))
    await asyncio.sleep(0.001)
    clock.advance(2)
    while bucket.try_acquire():
        await work()
    await early
    assert largest_burst(times, RATE) <= 5 + 0.01 * RATE + 1e-6


async def nothing():
    pass


@pytest.mark.slow
@pytest.mark.parametrize("cost", [0, 0.0002], ids=["idle loop", "busy loop"])
@pytest.mark.parametrize("stagger", [0, 0.003 / 20], ids=["in step", "staggered"])
@pytest.mark.parametrize("through", ["the bucket", "a call"])
@virtual
async def test_callers_with_short_time_outs_still_get_the_rate(clock, through, stagger, cost):
    bucket, times = TokenBucket(RATE), []
    take = bucket.acquire if through == "the bucket" else retry(policy(bucket))(nothing)

    async def caller(number):
        await asyncio.sleep(number * stagger)
        while clock.now() < 0.4:
            clock.advance(cost)  # when busy, a round of all callers outlasts a time-out, as it does in a real crowd
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.003):
                    await take()
                times.append(clock.now())

    await asyncio.gather(*map(caller, range(20)))
    assert sum(at < 0.4 for at in times) >= 0.9 * RATE * 0.4  # once the crowd thins, any bucket serves the rest
    assert largest_burst(times, RATE) <= 1 + (0.01 + 20 * cost) * RATE + 1e-6  # a caller may wake a round late


@pytest.mark.parametrize("next_comes", ["a waiter", "a reservation", "a waiter who was in line"])
@virtual
async def test_a_cancelled_waiter_with_a_reservation_behind_it_puts_no_two_tokens_in_one_slot(clock, next_comes):
    bucket, times = TokenBucket(1), []

    async def wait():
        await bucket.acquire()
        times.append(clock.now())

    async def join_the_line():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0.01)
        return task

    await wait()
    cancelled = await join_the_line()
    times.append(clock.now() + bucket.reserve())
    waiters = [await join_the_line()] if next_comes == "a waiter who was in line" else []
    cancelled.cancel()
    await asyncio.sleep(0.01)
    for _ in range(2):
        if next_comes == "a reservation":
            times.append(clock.now() + bucket.reserve())
        else:
            waiters.append(await join_the_line())
    await asyncio.gather(*waiters)
    assert largest_burst(times, 1) <= 1.01 + 1e-6, times


async def line_up(bucket):
    assert bucket.try_acquire()
    waiters = [asyncio.create_task(bucket.acquire()) for _ in range(3)]
    await asyncio.sleep(0)
    return waiters


@isolated
def test_a_sync_caller_on_a_loops_thread_is_served_behind_waiters_of_that_loop():
    async def main():
        bucket = TokenBucket(RATE)
        waiters = await line_up(bucket)
        bucket.acquire_sync()
        await asyncio.gather(*waiters)

    asyncio.run(main())


@pytest.mark.slow
@isolated
def test_callers_are_served_behind_waiters_of_a_loop_that_has_stopped():
    for take in [TokenBucket.acquire_sync, lambda bucket: asyncio.run(bucket.acquire())]:
        bucket, loop = TokenBucket(RATE), asyncio.new_event_loop()
        waiters = loop.run_until_complete(line_up(bucket))
        take(bucket)
        loop.run_until_complete(asyncio.wait(waiters))  # they are served too, if it starts again

        bucket = TokenBucket(RATE)
        waiters = loop.run_until_complete(line_up(bucket))
        loop.close()
        take(bucket)
