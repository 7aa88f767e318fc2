"""Reconciling many keys on SQLite: each is launched, and then looked at again with nothing to do."""

import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import Ratio, policy
from holdoff import Reconciler
from holdoff.adapters.sqlite import SqliteStore
from holdoff.testing import MemoryLauncher


async def microseconds_per_key(count):
    with tempfile.TemporaryDirectory() as folder:
        store, launcher = SqliteStore(Path(folder) / "state.db"), MemoryLauncher()
        keys = [f"key-{number}" for number in range(count)]
        await store.add(*keys)
        reconciler = Reconciler(policy(), store=store, launcher=launcher)

        async def look_at_all():
            began = time.process_time()
            for key in keys:
                await reconciler.reconcile(key)
            return time.process_time() - began

        seconds = await look_at_all()
        written = [await store.load(key) for key in keys]
        seconds += await look_at_all()
        assert len(launcher.launched) == count
        assert written == [await store.load(key) for key in keys], "a record was written although nothing changed"
        await store.close()
    return seconds / count * 1e6


def measure():
    few = min(asyncio.run(microseconds_per_key(1000)) for _ in range(3))
    many = asyncio.run(microseconds_per_key(10_000))
    figures = {"reconciling a key": {"1,000 keys": few, "10,000 keys": many}}
    return figures, [Ratio("time per key on SQLite at 10,000", "at 1,000", many / few, 1.5)]
