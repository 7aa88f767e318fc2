"""Each way to make one call under a policy. All take a plain function as the work."""

import asyncio
import inspect

import holdoff


def retry_sync(policy, work):
    return holdoff.retry(policy)(work)()


async def retry_async(policy, work):
    @holdoff.retry(policy)
    async def call():
        return work()

    return await call()


def attempts_sync(policy, work):
    for attempt in holdoff.attempts(policy):
        with attempt:
            result = work()
    return result


async def attempts_async(policy, work):
    async for attempt in holdoff.attempts(policy):
        with attempt:
            result = work()
    return result


def stream_sync(policy, work):
    (result,) = holdoff.stream(lambda resume: [work()], policy, after_items="reconnect")
    return result


async def stream_async(policy, work):
    async def connect(resume):
        yield work()

    (result,) = [item async for item in holdoff.stream(connect, policy, after_items="reconnect")]
    return result


SYNC = [retry_sync, attempts_sync, stream_sync]
ASYNC = [retry_async, attempts_async, stream_async]


def call(clock, way, policy, work):
    if inspect.iscoroutinefunction(way):
        return clock.run(asyncio.wait_for(way(policy, work), 10**5))
    return way(policy, work)


async def hold_a_slot(policy, seconds):
    """Returns once a task has begun an attempt that lasts that long."""
    holder = asyncio.create_task(holdoff.retry(policy)(asyncio.sleep)(seconds))
    await asyncio.sleep(0)
    return holder
