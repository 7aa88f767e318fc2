"""`RetryQueue` and `RetryExecutor`, against pools that never retry."""

import asyncio
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from aiolimiter import AsyncLimiter

from benchmarks.measuring import PLENTY, Ratio, policy, race, ratio
from holdoff import RetryExecutor, RetryQueue, TokenBucket

WORKERS = 20
RATE = 500  # items a second: slow enough that the loop sleeps before each, as it does under a real quota


async def bare_pool(handler, items, limiter=None):
    """Each item runs in its own task, so that it has its own context and can be cancelled alone."""
    queue = asyncio.Queue()

    async def work():
        while True:
            item = await queue.get()
            if limiter is not None:
                await limiter.acquire()
            await asyncio.create_task(handler(item))
            queue.task_done()

    workers = [asyncio.create_task(work()) for _ in range(WORKERS)]
    for item in range(items):
        queue.put_nowait(item)
    await queue.join()
    for worker in workers:
        worker.cancel()


async def retry_queue(handler, items, under):
    async with RetryQueue(under, handler, WORKERS) as queue:
        for item in range(items):
            queue.add(item)


def through(pool, items, new_setting=lambda: None, least_seconds=0):
    """A batch of items that each yield once. `new_setting` gives the pool a fresh policy or limiter."""

    def batch():
        handled, began = 0, time.monotonic()

        async def handle(item):
            nonlocal handled
            await asyncio.sleep(0)
            handled += 1

        asyncio.run(pool(handle, items, new_setting()))
        assert handled == items
        assert time.monotonic() - began >= least_seconds, "the limiter did not hold the items back"
        return items

    return batch


def measure_queue(rounds, items=5_000):
    gated = "with a free limiter and a time-out"
    contenders = {
        "bare pool": through(bare_pool, items),
        "holdoff": through(retry_queue, items, policy),
        gated: through(retry_queue, items, lambda: policy(TokenBucket(PLENTY, PLENTY), attempt_timeout=60)),
    }
    costs = race(contenders, rounds)
    return {"queue item": costs}, [
        ratio("queue item", costs, "bare pool", 2),
        Ratio(f"queue item {gated}", "bare pool", costs[gated] / costs["bare pool"], None),
    ]


def measure_held(rounds, items=200):
    """Every item but the first waits for its token, on the real clock."""
    least_seconds = (items - 1) / RATE
    contenders = {
        "aiolimiter pool": through(bare_pool, items, lambda: AsyncLimiter(1, 1 / RATE), least_seconds),
        "holdoff": through(retry_queue, items, lambda: policy(TokenBucket(RATE, 1)), least_seconds),
    }
    work, costs = "item that a limiter holds back", race(contenders, rounds)
    return {work: costs}, [ratio(work, costs, "aiolimiter pool", 1.5)]


def race_executors(work, threads, function, arguments, rounds, timer):
    def batch(new_executor):
        with new_executor(threads) as executor:
            assert len(list(executor.map(function, arguments))) == len(arguments)
        return len(arguments)

    executors = {"thread pool": ThreadPoolExecutor, "holdoff": functools.partial(RetryExecutor, policy())}
    costs = race({name: functools.partial(batch, new) for name, new in executors.items()}, rounds, timer)
    return {work: costs}, [ratio(work, costs, "thread pool", 2)]


def measure_few_threads(rounds):
    """Calls that do nothing, by the wall clock, since threads that wait for each other use no processor time."""
    return race_executors("executor, 8 threads (wall time)", 8, abs, range(5_000), rounds, time.perf_counter)


def measure_many_threads(rounds):
    """Calls that are slow enough for each to need a thread of its own."""
    return race_executors("executor, 1,000 threads", 1000, time.sleep, [0.2] * 1000, rounds, time.process_time)
