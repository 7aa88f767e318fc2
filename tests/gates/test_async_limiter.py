"""An `AsyncLimiter` that a policy shares with code that uses it directly."""

import asyncio

import pytest
from aiolimiter import AsyncLimiter

from holdoff import RetryQueue, retry
from tests.gates.pace import largest_burst
from tests.support import policy, virtual


async def as_calls(under, work):
    async def again_and_again():
        while True:
            await retry(under)(work)()

    await asyncio.gather(*(again_and_again() for _ in range(10)))


async def in_a_queue(under, work):
    async with RetryQueue(under, work, workers=10) as queue:
        for item in range(1000):
            queue.add(item)


@pytest.mark.parametrize("send", [as_calls, in_a_queue])
def test_direct_users_and_a_policy_share_the_tokens(send):
    async def main():
        limiter, tokens, enough = AsyncLimiter(1, 0.002), [], asyncio.Event()

        async def work(item=None, user="policy"):
            tokens.append(user)
            if len(tokens) == 200:
                enough.set()

        async def directly():
            while True:
                async with limiter:
                    await work(user="direct")

        tasks = [asyncio.create_task(each) for each in (send(policy(limiter), work), *(directly() for _ in range(10)))]
        await enough.wait()
        for task in tasks:
            task.cancel()
        return tokens.count("policy")

    assert 60 < asyncio.run(main()) < 140


@virtual
async def test_tokens_that_came_while_every_worker_was_busy_do_not_bunch(clock):
    starts, free = [], asyncio.Event()

    async def work(item):
        starts.append(clock.now())
        await free.wait()

    asyncio.get_running_loop().call_later(100, free.set)
    async with RetryQueue(policy(AsyncLimiter(1, 1)), work, workers=3) as queue:
        for item in range(12):
            queue.add(item)
    assert (len(starts), largest_burst(starts, 1)) == (12, pytest.approx(1, abs=0.01))
