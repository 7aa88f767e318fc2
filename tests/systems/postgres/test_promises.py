"""The reconciler's crash and race tests, with each record in PostgreSQL."""

import itertools

import pytest

from tests.drivers.reconciler import test_promises as promises
from tests.drivers.reconciler.test_sigkill import check_killed_controllers

pytestmark = pytest.mark.timeout(600)  # each makes tens of thousands of queries


@pytest.fixture(autouse=True)
def on_postgres(store, monkeypatch):
    numbers = itertools.count()

    class OwnKeys:
        """Each world has a key called `job`, so each gets a prefix."""

        def __init__(self):
            self.prefix = f"{next(numbers)}/"

        async def add(self, key):
            await store.add(self.prefix + key)

        async def load(self, key):
            return await store.load(self.prefix + key)

        async def save(self, key, data, *, version):
            return await store.save(self.prefix + key, data, version=version)

    monkeypatch.setattr(promises.World, "new_store", OwnKeys)


test_a_fault_at_any_call = promises.test_a_fault_before_or_after_any_call_changes_nothing
test_a_second_crash = promises.test_a_second_crash_during_the_recovery_changes_nothing
test_racing_replicas = promises.test_three_racing_replicas_count_exactly
test_a_racing_abort = promises.test_an_abort_among_racing_replicas_is_final_and_leaves_nothing_running
test_a_racing_revival = promises.test_a_revival_among_racing_replicas_counts_afresh


def test_counts_are_exact_through_sigkill_of_two_replicas(tmp_path, url):
    check_killed_controllers(tmp_path, url)
