"""What the tests do with a controller."""

import asyncio

from tests.systems.flyte.backend import USES_CONNECT, action

SERVICES = ["queue", "actions"] if USES_CONNECT else ["queue"]


def submit(controller, *names):
    return asyncio.gather(*(controller.submit_action(action(name)) for name in names))


def submitting(*names):
    return lambda controller: submit(controller, *names)


def names(prefix, count):
    return [f"{prefix}{n}" for n in range(count)]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def running(controller, name):
    """An action that has landed, and the future of its end."""
    result = asyncio.ensure_future(controller.submit_action(child := action(name)))
    await until(child.is_started)
    return child, result
