"""Cancellation that does not let up. Use a real loop: a virtual one would never be idle, so its time would stand."""

import asyncio

import anyio


class SlowToStop:
    """Work that runs until it is cancelled, and then needs some turns of the loop to clean up."""

    def __init__(self):
        self.running, self.began = 0, asyncio.Event()

    async def __call__(self, *arguments):
        self.running += 1
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            try:
                for _ in range(50):
                    await asyncio.sleep(0)
            finally:
                self.running -= 1


async def cancel_with_a_scope(main, work):
    """How much work was still running when `main` had ended."""

    async def cancel():
        await work.began.wait()
        scope.cancel()

    with anyio.CancelScope() as scope:
        canceller = asyncio.create_task(cancel())
        await main
    assert (scope.cancelled_caught, canceller.done()) == (True, True)
    return work.running


async def cancel_again_and_again(main, work):
    task = asyncio.create_task(main)
    await work.began.wait()
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    return work.running
