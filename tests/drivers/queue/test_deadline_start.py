import asyncio

import pytest

from holdoff import Deadline, RetryQueue, TokenBucket, why
from tests.support import Handler, policy, virtual


@virtual
async def test_an_items_deadline_runs_from_its_first_attempt_however_long_a_gate_held_it(clock):
    bucket, handler = TokenBucket("1/h"), Handler(clock)
    assert bucket.try_acquire()
    async with RetryQueue(policy(bucket, Deadline(5)), handler) as queue:
        assert await queue.submit("a") == "a"
    assert round(clock.now()) == 3600


@virtual
async def test_a_retry_that_gets_a_worker_after_its_deadline_does_not_start(clock):
    async def handle(seconds):
        await asyncio.sleep(seconds)
        raise ConnectionError

    async with RetryQueue(policy(Deadline(5)), handle, workers=1) as queue:
        queue.add(60, after=0.5)
        with pytest.raises(ConnectionError) as caught:
            await queue.submit(0)
    assert (why(caught.value).rule, why(caught.value).attempts) == ("deadline", 1)
