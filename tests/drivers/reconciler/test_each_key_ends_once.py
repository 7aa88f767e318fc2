"""`run` loses no key, and reports none twice."""

import asyncio
from collections import Counter

import pytest

from holdoff import ConcurrencyLimit, Reconciler
from holdoff.adapters.sqlite import SqliteStore
from holdoff.testing import MemoryLauncher, MemoryStore, VirtualClock
from tests.drivers.reconciler.rig import DOWN, Rig
from tests.isolation import PATIENCE, isolated, needs_eager_tasks
from tests.support import policy, virtual

KEYS = ["a", "b", "c"]


def cancelled_once(method):
    """As when a client cancels a future of its own. Nobody has cancelled the caller."""
    errors = [asyncio.CancelledError()]

    async def call(*arguments, **options):
        if errors:
            raise errors.pop()
        return await method(*arguments, **options)

    return call


@pytest.mark.parametrize("slots", [None, 1])
@pytest.mark.parametrize(
    "where", ["launcher.launch", "launcher.observe", "launcher.discard", "store.load", "store.save", "wanted", "on_end"]
)
def test_a_stray_cancelled_error_loses_no_key_and_costs_no_retry(clock, where, slots, caplog):
    ended = []

    async def wanted(key):
        return True

    async def on_end(key, decision):
        ended.append((key, decision.action, decision.attempts))

    under = policy(ConcurrencyLimit(slots)) if slots else policy()
    rig = Rig(clock, under, KEYS, wanted=cancelled_once(wanted) if where == "wanted" else wanted)
    if "." in where:
        port, method = getattr(rig, where.split(".")[0]), where.split(".")[1]
        setattr(port, method, cancelled_once(getattr(port, method)))
    rig.run(on_end=cancelled_once(on_end) if where == "on_end" else on_end)
    lost = KEYS[:1] if where == "on_end" else []  # an error in a hook is logged, and the hook is not called again
    assert sorted(ended) == [(key, "done", 0) for key in KEYS if key not in lost]
    assert ("a hook, predicate or rule raised" in caplog.text) == bool(lost)


async def abort_all_during_run(store, keys, poll):
    """How often `on_end` was called for each key."""
    launcher, ended = MemoryLauncher(), Counter()
    await store.add(*keys)
    reconciler = Reconciler(policy(), store=store, launcher=launcher, poll=poll)
    run = asyncio.create_task(reconciler.run(keys, on_end=lambda key, decision: ended.update([key])))
    while len(launcher.launched) < len(keys):
        await asyncio.sleep(poll)
    await asyncio.gather(*map(reconciler.abort, keys))
    await run
    return ended


def test_on_end_is_called_once_for_each_key_aborted_on_sqlite(tmp_path):
    async def main():
        async with asyncio.timeout(PATIENCE), SqliteStore(tmp_path / "jobs.db") as store:
            return await abort_all_during_run(store, keys, poll=0.01)

    keys = [f"job-{n}" for n in range(100)]
    assert asyncio.run(main()) == Counter(keys)


@virtual
async def test_on_end_is_called_once_for_a_key_aborted_while_it_is_being_looked_at(clock):
    class SlowStore(MemoryStore):
        async def load(self, key):
            await asyncio.sleep(1)
            return await super().load(key)

    assert await abort_all_during_run(SlowStore(), KEYS, poll=0.01) == Counter(KEYS)


@virtual
async def test_aborting_a_key_from_its_own_on_end_does_not_report_it_again(clock):
    store, ended = MemoryStore(), []
    await store.add("job")

    async def unwanted(key):
        return False

    async def on_end(key, decision):
        ended.append(key)
        if len(ended) == 1:
            await reconciler.abort(key)

    reconciler = Reconciler(policy(), store=store, launcher=MemoryLauncher(), wanted=unwanted)
    await reconciler.run(["job"], on_end=on_end)
    assert ended == ["job"]


@needs_eager_tasks
@isolated
def test_every_key_ends_once_under_eager_tasks():
    async def keys():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        for key in KEYS:
            yield key

    rig, ended = Rig(VirtualClock(), policy(ConcurrencyLimit(2)), KEYS), []
    rig.run(lambda key, attempt: DOWN if attempt == 1 else None, keys(), on_end=lambda key, _: ended.append(key))
    assert sorted(ended) == KEYS, ended
