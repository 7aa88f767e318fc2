"""The token bucket, and the queue's throughput, memory and growth."""

import asyncio
import gc
import time
import tracemalloc

from aiolimiter import AsyncLimiter

from benchmarks.measuring import PLENTY, Ratio, policy, race
from holdoff import RetryQueue, TokenBucket

WORKERS, ITEMS = 20, 10_000


def contender(main, *arguments):
    return lambda: asyncio.run(main(*arguments))


async def take_tokens(new_limiter):
    limiter = new_limiter()
    for _ in range(30_000):
        async with limiter:
            pass
    return 30_000


async def yield_once(item):
    await asyncio.sleep(0)


async def bare_pool():
    queue = asyncio.Queue()

    async def work():
        while True:
            await yield_once(await queue.get())
            queue.task_done()

    workers = [asyncio.create_task(work()) for _ in range(WORKERS)]
    for item in range(ITEMS):
        queue.put_nowait(item)
    await queue.join()
    for worker in workers:
        worker.cancel()
    return ITEMS


async def retry_queue(under):
    async with RetryQueue(under, yield_once, WORKERS) as queue:
        for item in range(ITEMS):
            queue.add(item)
    return ITEMS


async def fill_with_waiting(items, read_meter):
    """What `read_meter` gains for each item that is added, fails once, and is left waiting in backoff."""
    all_failed, failed = asyncio.Event(), 0

    async def fail(item):
        nonlocal failed
        failed += 1
        if failed == items:
            all_failed.set()
        raise ConnectionError("refused")

    try:
        async with RetryQueue(policy(initial="1h"), fail, WORKERS) as queue:
            before = read_meter()
            for item in range(items):
                queue.add(item)
            await all_failed.wait()
            gained = read_meter() - before
            assert (len(queue), failed) == (items, items)
            raise InterruptedError  # cancels them
    except InterruptedError:
        return gained / items


def bytes_per_item(items):
    tracemalloc.start()
    try:
        return asyncio.run(fill_with_waiting(items, lambda: tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()


def microseconds_per_item(items):
    gc.collect()
    return asyncio.run(fill_with_waiting(items, time.process_time)) * 1e6


def measure_bucket(rounds):
    limiters = {"holdoff": lambda: TokenBucket(PLENTY, PLENTY), "aiolimiter": lambda: AsyncLimiter(PLENTY, 1)}
    tokens = race({name: contender(take_tokens, new) for name, new in limiters.items()}, rounds)
    ratio = Ratio("async with a free bucket", "aiolimiter", tokens["holdoff"] / tokens["aiolimiter"], 0.5)
    return {"free token": tokens}, [ratio]


def measure_queue(rounds):
    gated = policy(TokenBucket(PLENTY, PLENTY), attempt_timeout=60)
    pools = race(
        {
            "bare pool": contender(bare_pool),
            "holdoff": contender(retry_queue, policy()),
            "holdoff, limiter and time-out": contender(retry_queue, gated),
        },
        rounds,
    )
    return {"queue item": pools}, [
        Ratio("queue", "bare pool", pools["holdoff"] / pools["bare pool"], 2),
        Ratio(
            "queue, limiter and time-out", "bare pool", pools["holdoff, limiter and time-out"] / pools["bare pool"], 2
        ),
    ]


def measure_waiting(few, many):
    seconds = {
        f"{few:,} items": min(microseconds_per_item(few) for _ in range(3)),
        f"{many:,} items": microseconds_per_item(many),
    }
    memory = {f"{items:,} items": bytes_per_item(items) for items in (few, many)}
    (time_few, time_many), (bytes_few, bytes_many) = seconds.values(), memory.values()
    return {"waiting item": seconds, "waiting item (bytes)": memory}, [
        Ratio("memory of a waiting item", "700 bytes", max(memory.values()) / 700, 1, margin=1),
        Ratio(f"time per item at {many:,}", f"at {few:,}", time_many / time_few, 1.5),
        Ratio(f"memory per item at {many:,}", f"at {few:,}", bytes_many / bytes_few, 1.5, margin=1),
    ]
