"""How a queue's items wait for gates."""

import asyncio
import contextlib
import gc
import weakref

import pytest

from holdoff import Backoff, Classify, ConcurrencyLimit, Permit, Policy, Refusal, RetryQueue, TokenBucket, Wait, retry
from tests.engine.gates import Scripted, in_role, shut_until
from tests.support import Handler, policy, virtual


def counter():
    return Scripted(lambda request, now: Permit())


@virtual
async def test_a_backlog_at_a_shut_gate_costs_few_asks_and_empties_at_once(clock):
    gate = Scripted(lambda request, now: Refusal() if now < 60 else Permit())
    async with RetryQueue(policy(gate), Handler(clock)) as queue:
        for item in range(2000):
            queue.add(item)
    assert clock.now() < 60.2
    assert len(gate.asks) < 2 * 2000 + 60 * 10 + 10


@virtual
async def test_a_backlog_does_not_go_to_and_fro_between_two_lines(clock):
    under = policy(gate := counter(), TokenBucket(50), ConcurrencyLimit(1, per_group=True))
    async with RetryQueue(under, Handler(clock, 0.01), workers=2, group=lambda item: item % 3) as queue:
        for item in range(500):
            queue.add(item)
    assert len(gate.asks) < 6 * 500
    assert clock.now() < 10.5


@pytest.mark.parametrize("answer", [Refusal, Wait])
@pytest.mark.parametrize("by", ["group", "key"])
@virtual
async def test_items_that_a_gate_holds_back_do_not_hold_up_others(clock, answer, by):
    def admit(request, now):
        opens_at = 1 if request.key == "b" else 600
        scope = {"scope": request.key} if by == "key" else {}
        return Permit() if now >= opens_at else answer(0.5 if now < 2 else 600, **scope)

    group = (lambda item: item == "b") if by == "group" else None
    async with RetryQueue(policy(Scripted(admit)), handler := Handler(clock), group=group) as queue:
        for item in (*range(300), "b"):
            queue.add(item)
    assert dict(handler.starts)["b"] == pytest.approx(1)


@virtual
async def test_a_backlog_for_tokens_keeps_its_order_and_does_not_crowd_out_a_call(clock):
    under, handler = policy(TokenBucket(1)), Handler(clock)
    async with RetryQueue(under, handler, workers=3) as queue:
        for item in range(100):
            queue.add(item)
        await asyncio.sleep(0.5)
        await retry(under)(handler)("call")
    assert [item for item, _ in handler.starts] == [*range(4), "call", *range(4, 100)]


@virtual
async def test_items_behind_a_backlog_for_tokens_ask_only_to_join_the_line_and_to_pass(clock):
    async with RetryQueue(policy(gate := counter(), TokenBucket(100)), handler := Handler(clock), workers=3) as queue:
        for item in range(500):
            queue.add(item)
    assert [item for item, _ in handler.starts] == list(range(500))
    assert clock.now() == pytest.approx(4.99)
    assert len(gate.asks) < 2.1 * 500


def bucket_that_spares_a_group():
    bucket = TokenBucket(1)
    return [in_role("limiter", lambda request, now: Permit() if request.group else bucket.admit(request, now))]


@pytest.mark.parametrize("gates", [lambda: [TokenBucket(1, per_group=True)], bucket_that_spares_a_group])
@virtual
async def test_an_item_that_a_limiter_would_let_pass_does_not_wait_behind_its_backlog(clock, gates):
    def group(item):
        return "other" if item == "other" else None

    async with RetryQueue(policy(*gates()), handler := Handler(clock), workers=2, group=group) as queue:
        for item in (*range(10), "other"):
            queue.add(item)
    assert dict(handler.starts)["other"] == 0


@virtual
async def test_the_backlog_of_another_gate_does_not_join_that_of_a_limiter(clock):
    gate = Scripted(lambda request, now: Refusal(600) if request.group and now < 600 else Permit())
    async with RetryQueue(policy(gate, TokenBucket(1)), Handler(clock), workers=2, group=lambda i: i < 0) as queue:
        for item in (-1, *range(10), -2):
            queue.add(item)
        await asyncio.sleep(0.5)
        assert (-2, 1) in gate.asks


@virtual
async def test_the_clock_hears_of_each_wait_for_a_token_once(clock):
    async with RetryQueue(policy(bucket := TokenBucket(1)), Handler(clock)) as queue:
        for item in range(3):
            queue.add(item)
    assert clock.waits == [1, 2]
    first, *others = [asyncio.create_task(bucket.acquire()) for _ in range(3)]
    await asyncio.sleep(0.5)
    first.cancel()
    await asyncio.gather(*others)
    assert clock.waits[2:] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("gate", [lambda: ConcurrencyLimit(1), lambda: Scripted(shut_until(9999))])
@virtual
async def test_items_that_are_cancelled_at_a_gate_are_let_go(clock, gate):
    class Item:
        pass

    alive = weakref.WeakSet()
    async with RetryQueue(policy(gate()), Handler(clock, 9999), workers=2) as queue:
        for stays in range(4):
            queue.add(stays)
        for key in range(4, 1004):
            alive.add(item := Item())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(queue.submit(item, key=key), 1)
        gc.collect()
        assert len(alive) < 200


@pytest.mark.parametrize("gates", [(), (TokenBucket(1000),)], ids=["no gate", "a limiter with tokens to spare"])
@virtual
async def test_retries_get_one_turn_in_five_of_workers_that_are_short(clock, gates):
    order = []

    async def handle(item):
        order.append("retry" if item < 0 else "first")
        await asyncio.sleep(1)
        if item < 0:
            raise ConnectionError

    under = Policy(Classify(transient=[ConnectionError]), Backoff(0), *gates, endless=True)
    async with RetryQueue(under, handle, workers=2) as queue:
        for item in range(-100, 0):
            queue.add(item)
        await asyncio.sleep(100.5)
        order.clear()
        await asyncio.gather(*map(queue.submit, range(40)))
        for item in range(-100, 0):
            queue.cancel(item)
    assert order.count("retry") == pytest.approx(10, abs=2)
