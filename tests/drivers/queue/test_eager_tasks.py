"""An eager task starts inside `create_task`, before its maker has taken note of it."""

import asyncio

from holdoff import ConcurrencyLimit, RetryQueue, TokenBucket
from holdoff.testing import VirtualClock
from tests.isolation import isolated, needs_eager_tasks
from tests.support import Handler, policy

pytestmark = needs_eager_tasks


def run_eagerly(main):
    async def eagerly():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        await main(clock)

    clock = VirtualClock()
    clock.run(eagerly())


@isolated
def test_items_run_and_are_retried_under_eager_tasks():
    async def main(clock):
        for gates in [(), (ConcurrencyLimit(1), TokenBucket(10))]:
            handler = Handler(clock, 1, a=2, c=1)
            async with RetryQueue(policy(*gates, attempt_timeout=5), handler, workers=2) as queue:
                assert await asyncio.gather(*map(queue.submit, "abc")) == list("abc")
            assert sorted(item for item, _ in handler.starts) == list("aaabcc"), handler.starts

    run_eagerly(main)


@isolated
def test_add_never_runs_a_handler_before_it_returns():
    async def main(clock):
        events = []

        async def handle(item):
            events.append(f"began {item}")
            if item == "a":
                queue.add("b")
            events.append(f"ended {item}")

        async with RetryQueue(policy(), handle) as queue:
            queue.add("a")
            events.append("added a")
        assert events == ["added a", "began a", "ended a", "began b", "ended b"], events

    run_eagerly(main)
