"""No handler outlives the block, however often the task that leaves it is cancelled."""

import asyncio

import anyio
import pytest

from holdoff import RetryQueue
from tests.drivers.cancelling import SlowToStop, cancel_again_and_again, cancel_with_a_scope
from tests.support import policy


async def use_a_queue(handler, stays_in):
    async with RetryQueue(policy(), handler) as queue:
        for item in "abc":
            queue.add(item)
        if stays_in == "the body":
            await asyncio.Event().wait()


@pytest.mark.parametrize("cancel", [cancel_with_a_scope, cancel_again_and_again])
@pytest.mark.parametrize("stays_in", ["the body", "the exit"])
def test_no_handler_outlives_the_block(cancel, stays_in):
    handler = SlowToStop()
    assert asyncio.run(cancel(use_a_queue(handler, stays_in), handler)) == 0


def test_waiting_for_handlers_under_a_cancelled_scope_does_not_spin():
    async def handler(item):
        scope.cancel()
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(200):
                await asyncio.sleep(0)
            cancels.append(owner.cancelling())

    async def main():
        nonlocal owner, scope
        owner = asyncio.current_task()
        with anyio.CancelScope() as scope:
            await use_a_queue(handler, "the body")

    owner, scope, cancels = None, None, []
    asyncio.run(main())
    assert 0 < max(cancels) < 5
