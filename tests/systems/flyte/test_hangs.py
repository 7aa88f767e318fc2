"""Which enqueues are taken to hang, in virtual time."""

import asyncio

from holdoff.adapters.flyte.hangs import Hangs
from holdoff.testing import VirtualClock

TIMEOUT = 5


def found_to_hang(*rpcs):
    """Of RPCs given as (sent at, ended at), when each that hangs is found to, by its index."""
    found = {}

    async def main():
        hangs = Hangs(lambda task: found.setdefault(tasks.index(task), clock.now()))

        async def rpc(sent_at, ended_at):
            await asyncio.sleep(sent_at)
            with hangs.watching(TIMEOUT):
                await asyncio.sleep(ended_at - sent_at)

        tasks = [asyncio.create_task(rpc(*times)) for times in rpcs]
        await asyncio.gather(*tasks)

    with VirtualClock() as clock:
        clock.run(main())
    return found


def test_a_slow_backend_that_answers_in_order_has_none():
    assert found_to_hang(*((max(0, n - 20) / 10, n / 10) for n in range(1, 100))) == {}


def test_one_that_later_ones_overtake_hangs():
    found = found_to_hang((0, TIMEOUT), *((n / 20, n / 20 + 0.01) for n in range(100)))
    assert list(found) == [0]
    assert 0.2 <= found[0] <= 0.31


def test_all_hang_when_only_deadlines_are_heard():
    sent = [n / 10 for n in range(100)]
    found = found_to_hang(*((at, at + TIMEOUT) for at in sent))
    assert [0.19 <= found[index] - at <= 0.26 for index, at in enumerate(sent)] == [True] * 100
