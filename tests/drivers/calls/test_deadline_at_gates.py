"""A call's deadline runs from the call, so it ends a first attempt's wait at a gate too."""

import asyncio

import pytest
from aiolimiter import AsyncLimiter

import holdoff
from holdoff import ConcurrencyLimit, Deadline, FailureError, TokenBucket
from tests.drivers.calls.ways import ASYNC, SYNC, call, hold_a_slot
from tests.engine.gates import Scripted
from tests.isolation import isolated
from tests.support import Flaky, policy, virtual

NOTHING_WAS_SENT = ("timeout:attempt", "deadline", 0)


def verdict(caught):
    gave_up = holdoff.why(caught.value)
    return caught.value.failure.code, gave_up.rule, gave_up.attempts


@pytest.mark.parametrize("way", SYNC + ASYNC)
def test_a_first_wait_for_a_token_ends_at_the_deadline_and_spends_none(clock, way):
    bucket, work = TokenBucket("1/h"), Flaky("sent")
    assert bucket.try_acquire()
    with pytest.raises(FailureError) as caught:
        call(clock, way, policy(bucket, Deadline(5)), work)
    assert (verdict(caught), work.calls, clock.now()) == (NOTHING_WAS_SENT, 0, pytest.approx(5))
    assert bucket.reserve() == pytest.approx(3595)


@pytest.mark.parametrize("way", ASYNC)
@virtual
async def test_a_first_wait_for_an_aiolimiter_ends_at_the_deadline(clock, way):
    limiter, work = AsyncLimiter(1, 3600), Flaky("sent")
    await limiter.acquire()
    with pytest.raises(FailureError) as caught:
        await way(policy(limiter, Deadline(5)), work)
    assert (verdict(caught), work.calls, clock.now()) == (NOTHING_WAS_SENT, 0, pytest.approx(5))


@pytest.mark.parametrize("way", ASYNC)
@virtual
async def test_a_first_wait_for_a_slot_ends_at_the_deadline_and_leaves_the_line(clock, way):
    under, work = policy(ConcurrencyLimit(1), Deadline(5)), Flaky("sent")
    holder = await hold_a_slot(under, 3600)
    with pytest.raises(FailureError) as caught:
        await way(under, work)
    assert (verdict(caught), work.calls, clock.now()) == (NOTHING_WAS_SENT, 0, pytest.approx(5))
    await holder
    assert await way(under, work) == "sent"


@isolated
def test_a_threads_first_wait_for_a_slot_ends_at_the_deadline():
    slots, work = ConcurrencyLimit(1), Flaky("sent")

    def waiting(way):
        with pytest.raises(FailureError) as caught:
            way(policy(slots, Deadline(0.01)), work)
        return verdict(caught)

    holder = holdoff.Gatekeeper(policy(slots))
    assert holder.admit("key") == 0
    assert [waiting(way) for way in SYNC] == [NOTHING_WAS_SENT] * len(SYNC)
    assert work.calls == 0


@virtual
async def test_waits_at_two_gates_share_one_deadline(clock):
    under = policy(ConcurrencyLimit(1), TokenBucket(1 / 6), Deadline(5))
    holder = await hold_a_slot(under, 3)
    with pytest.raises(FailureError) as caught:
        await holdoff.retry(under)(Flaky("sent").later)()
    assert (verdict(caught), clock.now()) == (NOTHING_WAS_SENT, pytest.approx(5))
    await holder


@pytest.mark.parametrize("way", ASYNC)
@virtual
async def test_time_at_a_gate_leaves_less_for_retries(clock, way):
    under, work = policy(ConcurrencyLimit(1), Deadline(5)), Flaky(ConnectionError)
    holder = await hold_a_slot(under, 3)
    with pytest.raises(ConnectionError) as caught:
        await way(under, work)
    assert (holdoff.why(caught.value).rule, work.calls) == ("deadline", 2)  # at 3 and 4; the next would be at 6
    await holder


def test_an_attempts_timeout_leaves_out_the_time_at_a_gate(clock):
    bucket = TokenBucket(1 / 3)
    assert bucket.try_acquire()
    for attempt in holdoff.attempts(policy(bucket, Deadline(5))):
        with attempt:
            timeout = attempt.timeout
    assert timeout == pytest.approx(2)


@virtual
async def test_on_give_up_hears_of_a_call_that_never_left_a_gate(clock):
    bucket, heard = TokenBucket("1/h"), []
    assert bucket.try_acquire()
    retrying = holdoff.retry(policy(bucket, Deadline(5)), on_give_up=lambda error, decision: heard.append(decision))
    with pytest.raises(FailureError):
        await asyncio.create_task(retrying(Flaky("sent").later)())
    assert [decision.rule for decision in heard] == ["deadline"]


def test_a_wait_of_no_time_does_not_spin(clock):
    gate = Scripted(lambda request, now: holdoff.Wait(0))
    with pytest.raises(holdoff.FailureError):
        holdoff.retry(policy(holdoff.Deadline(0.1), gate))(Flaky("sent"))()
    assert len(gate.asks) < 110
