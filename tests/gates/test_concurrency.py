"""The concurrency limit."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from holdoff import ConcurrencyLimit, Deadline, RetryQueue, retry
from tests.support import Handler, policy, virtual


@virtual
async def test_a_full_group_does_not_block_others_and_idle_groups_are_forgotten(clock):
    limit, handler = ConcurrencyLimit(2, per_group=True), Handler(clock, 10)
    async with RetryQueue(policy(limit), handler, workers=3, group=lambda item: item[0]) as queue:
        for item in ("a1", "a2", "a3", "a4", "a5", "b1"):
            queue.add(item)
    assert dict(handler.starts) == {"a1": 0, "a2": 0, "b1": 0, "a3": 10, "a4": 10, "a5": 20}
    await asyncio.sleep(2)
    retry(policy(limit))(list)()
    assert limit.groups == {}


@pytest.mark.parametrize(("per_group", "expected"), [(False, [0, 10, 20, 30]), (True, [0, 0, 10, 20])])
@virtual
async def test_calls_wait_for_a_slot_and_hold_none_in_backoff(clock, per_group, expected):
    handler = Handler(clock, 10, a1=1)
    call = retry(policy(ConcurrencyLimit(1, per_group)), group=lambda item: item[0])(handler)
    await asyncio.gather(call("a1"), call("a2"), call("b1"))
    assert [at for _, at in handler.starts] == expected


def test_threads_and_loops_share_the_slots(switching_threads):
    under, lock, inside, most = policy(ConcurrencyLimit(2)), threading.Lock(), [0], []

    @contextlib.contextmanager
    def counted():
        with lock:
            inside[0] += 1
            most.append(inside[0])
        yield
        with lock:
            inside[0] -= 1

    async def work(item):
        with counted():
            await asyncio.sleep(0)

    async def in_queue():
        async with RetryQueue(under, work) as queue:
            for number in range(100):
                queue.add(number)

    def in_thread():
        for _ in range(100):
            retry(under)(counted()(time.sleep))(0)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda job: job(), [in_thread, lambda: asyncio.run(in_queue())] * 3))
    assert (len(most), max(most)) == (600, 2)


@virtual
async def test_a_deadline_ends_a_queues_wait_for_a_slot(clock):
    async def handle(item):
        await asyncio.sleep(item)
        raise ConnectionError

    async with RetryQueue(policy(ConcurrencyLimit(1), Deadline(5)), handle) as queue:
        queue.add(1000, after=0.5)
        with pytest.raises(ConnectionError):
            await queue.submit(0)
        assert clock.now() == 5
