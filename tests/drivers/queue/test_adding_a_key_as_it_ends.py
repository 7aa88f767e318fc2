"""An item that comes once its key's handler has ended is new work, even while callbacks for the old one run."""

import asyncio

import pytest

from holdoff import RetryQueue
from tests.support import policy, submit, virtual


class Versions:
    """The handler raises `error` for v1. Each callback takes 10 s."""

    def __init__(self, error):
        self.error, self.ran = error, []

    async def handle(self, item):
        self.ran.append(item)
        if item == "v1":
            raise self.error
        return f"ran {item}"

    async def slowly(self, *arguments):
        await asyncio.sleep(10)
        return "recovered v1"


@virtual
async def test_an_item_submitted_during_recover_runs_afterwards(clock):
    versions = Versions(FileExistsError)
    async with RetryQueue(policy(), versions.handle, recover=versions.slowly) as queue:
        first = submit(queue, "v1", key="k")
        await asyncio.sleep(5)
        assert (await queue.submit("v2", key="k"), await first) == ("ran v2", "recovered v1")
    assert (versions.ran, clock.now()) == (["v1", "v2"], pytest.approx(10))


@virtual
async def test_items_added_during_recover_collapse_into_one_more_run(clock):
    versions = Versions(FileExistsError)
    async with RetryQueue(policy(), versions.handle, recover=versions.slowly) as queue:
        for item in ("v1", "v2", "v3"):
            queue.add(item, key="k")
            await asyncio.sleep(1)
    assert versions.ran == ["v1", "v3"]


@virtual
async def test_an_item_that_recover_itself_adds_runs(clock):
    versions = Versions(FileExistsError)
    async with RetryQueue(policy(), versions.handle, recover=lambda error: queue.add("v2", key="k")) as queue:
        queue.add("v1", key="k")
    assert versions.ran == ["v1", "v2"]


@virtual
async def test_an_item_submitted_during_a_recover_that_fails_does_not_share_its_error(clock):
    async def recover(error):
        await asyncio.sleep(10)
        raise LookupError

    async with RetryQueue(policy(), Versions(FileExistsError).handle, recover=recover) as queue:
        first = submit(queue, "v1", key="k")
        await asyncio.sleep(5)
        second = submit(queue, "v2", key="k")
        with pytest.raises(LookupError):
            await first
        assert await second == "ran v2"


@pytest.mark.parametrize(("hook", "error"), [("on_give_up", KeyError), ("on_retry", ConnectionError)])
@virtual
async def test_an_item_submitted_during_a_hook_runs(clock, hook, error):
    versions = Versions(error)
    async with RetryQueue(policy(wait=20), versions.handle, **{hook: versions.slowly}) as queue:
        queue.add("v1", key="k")
        await asyncio.sleep(5)
        assert await queue.submit("v2", key="k") == "ran v2"
    assert versions.ran == ["v1", "v2"]
