"""A controller that stops gives back what it held of the gates, since the policy may outlive it."""

import asyncio
import gc

import pytest

from holdoff import CircuitBreaker, ConcurrencyLimit, Reconciler, retry
from holdoff.testing import MemoryLauncher, MemoryStore
from tests.drivers.cancelling import SlowToStop, cancel_again_and_again, cancel_with_a_scope
from tests.drivers.reconciler.rig import Rig
from tests.support import Flaky, policy

KEYS = ["a", "b", "c", "d"]


def run_and_cancel(rig):
    with pytest.raises(TimeoutError):
        rig.clock.run(asyncio.wait_for(rig.reconciler.run(rig.keys), 2.5))


def free_slots(clock, under):
    async def main():
        began = []

        @retry(under)
        async def hold():
            began.append(1)
            await asyncio.sleep(60)

        await asyncio.wait([asyncio.create_task(hold()) for _ in range(5)], timeout=1)
        return len(began)

    return clock.run(main())


def test_cancelling_run_gives_its_slots_back_and_leaves_its_attempts_running(clock):
    rig = Rig(clock, policy(ConcurrencyLimit(2)), KEYS)
    run_and_cancel(rig)
    assert (free_slots(clock, rig.policy), rig.alive()) == (2, ["a", "b"])


@pytest.mark.parametrize("successor", ["another reconciler", "the same one"])
def test_the_next_run_finishes_the_work_within_the_limit(clock, successor):
    rig = Rig(clock, policy(ConcurrencyLimit(2)), KEYS)
    run_and_cancel(rig)
    _kept = rig.reconciler  # so that it is not its finaliser that frees the slots
    if successor == "another reconciler":
        rig.restart()
    rig.run(keys=KEYS[::-1])
    assert ([rig.state(key).decision.action for key in KEYS], rig.most_alive) == (["done"] * 4, 2)


def test_a_run_whose_watch_breaks_gives_its_slots_back(clock):
    async def watch():
        yield "a"
        yield "b"
        await asyncio.sleep(2.5)
        raise ConnectionError

    rig = Rig(clock, policy(ConcurrencyLimit(2)), KEYS)
    with pytest.raises(ConnectionError):
        clock.run(rig.reconciler.run(watch()))
    assert (free_slots(clock, rig.policy), rig.alive()) == (2, ["a", "b"])


def test_cancelling_run_gives_up_its_probes_place(clock):
    under = policy(CircuitBreaker(min_calls=1, open_for=60, probes=1))
    rig = Rig(clock, under)
    rig.reconcile()
    rig.fail()
    clock.advance(60)
    run_and_cancel(rig)
    assert (rig.alive(), retry(under)(Flaky("sent"))()) == (["job"], "sent")


def test_a_reconciler_that_is_dropped_gives_its_slots_back(clock):
    rig = Rig(clock, policy(ConcurrencyLimit(2)), KEYS)
    rig.reconcile("a")
    rig.reconcile("b")
    assert free_slots(clock, rig.policy) == 0
    del rig.reconciler
    gc.collect()
    assert free_slots(clock, rig.policy) == 2


@pytest.mark.parametrize("cancel", [cancel_with_a_scope, cancel_again_and_again])
def test_no_launch_outlives_a_cancelled_run(cancel):
    store, launcher = MemoryStore(), MemoryLauncher()
    launcher.launch = SlowToStop()
    asyncio.run(store.add(*KEYS))
    run = Reconciler(policy(), store=store, launcher=launcher).run(KEYS)
    assert asyncio.run(cancel(run, launcher.launch)) == 0
