"""The tasks that test_a0.py runs through the SDK's own entry point."""

import asyncio

import flyte

import holdoff.adapters.flyte

holdoff.adapters.flyte.install()

env = flyte.TaskEnvironment("test", image="unused")


@env.task
async def square(n: int) -> int:
    return n * n


@env.task
async def sum_of_squares() -> int:
    return sum(await asyncio.gather(*map(square, (1, 2, 3))))


@env.task
async def nothing(n: int) -> None:
    pass


@env.task
async def fan_out() -> int:
    """How many of eight children could not be enqueued."""
    results = await asyncio.gather(*map(nothing, range(8)), return_exceptions=True)
    return sum(isinstance(result, flyte.errors.RuntimeSystemError) for result in results)


@env.task
async def impatient() -> int:
    """Gives up on a child after 3 s, and ends."""
    try:
        await asyncio.wait_for(nothing(0), 3)
    except TimeoutError:
        return 1
    return 0
