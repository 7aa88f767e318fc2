"""`pause_on_hint`."""

import asyncio
import contextlib
import itertools

import pytest

import holdoff
from holdoff import TokenBucket
from tests.engine.gates import Scripted
from tests.gates.limited import Traffic, policy_with, throttled
from tests.support import Flaky, virtual


def hint(limiter, seconds, group=None, **options):
    """Another caller is told to wait, and gives up."""
    with contextlib.suppress(holdoff.FailureError):
        holdoff.retry(policy_with(limiter, retries=0, **options), group=lambda: group)(Flaky(throttled(seconds)))()


@pytest.mark.parametrize(("pauses", "expected"), [(True, [30, 30.5, 31, 31.5]), (False, [0] * 4)])
@virtual
async def test_one_hint_holds_back_everyone_and_they_return_at_the_rate(clock, pauses, expected):
    traffic, limiter = Traffic(clock), TokenBucket(2, 50, pause_on_hint=pauses)
    hint(limiter, 30)
    await asyncio.gather(*map(traffic.through(limiter), range(4)))
    assert traffic.times() == pytest.approx(expected)


@virtual
async def test_a_queues_waiting_items_are_held_too(clock):
    traffic = Traffic(clock)

    async def handle(item):
        await traffic.start(item)
        if len(traffic.starts) == 1:
            await asyncio.sleep(0.1)
            raise throttled(30)

    async with holdoff.RetryQueue(policy_with(TokenBucket(2, pause_on_hint=True)), handle) as queue:
        for item in range(4):
            queue.add(item)
    assert traffic.times() == pytest.approx([0, 30.1, 30.6, 31.1, 31.6])


@pytest.mark.parametrize("long_hint", ["cut", "give_up"])
def test_a_pause_is_no_longer_than_max_hint(clock, long_hint):
    hint(limiter := TokenBucket(2, pause_on_hint=True), 86400, max_hint=20, long_hint=long_hint)
    assert limiter.reserve() == 20


def test_hints_that_overlap_do_not_add_up_and_no_refund_shortens_a_pause(clock):
    limiter = TokenBucket(10, 100, weighted=True, pause_on_hint=True)
    gates, tracker = holdoff.Gatekeeper(policy := policy_with(limiter)), holdoff.Tracker(policy)
    assert not any(gates.admit(key, cost=20) for key in (30, 29, 5, "cheap"))
    for key in (30, 29, 5):
        gates.release(key, tracker.failed(key, throttled(key).failure))
    gates.settle("cheap", 0)
    assert gates.admit("next", cost=10) == 31


@pytest.mark.parametrize("rate", [0.1, 1000])
def test_a_new_rate_leaves_a_pause_as_long_as_it_was(clock, rate):
    hint(limiter := TokenBucket(10, pause_on_hint=True), 30)
    clock.advance(10)
    limiter.rate = rate
    assert limiter.reserve() == pytest.approx(20)


@virtual
async def test_a_groups_pause_holds_only_that_group_and_is_not_dropped_as_idle(clock):
    traffic, limiter = Traffic(clock), TokenBucket(100, pause_on_hint=True, per_group=True)
    hint(limiter, 30, group="a")
    await asyncio.sleep(10)
    for group in "ba":
        await traffic.through(limiter)(group)
    assert traffic.times() == pytest.approx([10, 30])


@virtual
async def test_those_who_wait_out_a_pause_leave_their_slots_to_other_policies(clock):
    traffic, slots, limiter = Traffic(clock), holdoff.ConcurrencyLimit(2), TokenBucket(1, pause_on_hint=True)
    hint(limiter, 30)
    await asyncio.gather(*map(traffic.through(slots, limiter), range(3)), traffic.through(slots)("other"))
    assert (traffic.times("other"), traffic.times()[1:]) == ([0], pytest.approx([30, 31, 32]))


@pytest.mark.slow
@virtual
async def test_repeated_pauses_cost_a_waiter_no_more_asks_in_a_longer_line(clock):
    async def asks_for_each(waiters):
        sent, counter = itertools.count(), Scripted(lambda request, now: holdoff.Permit())

        @holdoff.retry(policy_with(counter, TokenBucket(100, pause_on_hint=True), retries=0))
        async def send():
            if next(sent) % 20 == 0:
                raise throttled(1)

        await asyncio.gather(*(send() for _ in range(waiters)), return_exceptions=True)
        return len(counter.asks) / waiters

    assert await asks_for_each(1600) < 1.15 * await asks_for_each(400)


def test_simulate_shows_the_attempts_that_a_pause_saves():
    workload = holdoff.Outage(clients=200, spread=20, down_at=0, down_for=20, retry_after=20)
    policies = (policy_with(TokenBucket(15, pause_on_hint=on), name=str(on), retries=3) for on in (False, True))
    results = holdoff.simulate(*policies, workload=workload).results
    assert results["True"].attempts < 205 < 390 < results["False"].attempts
