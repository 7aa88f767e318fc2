"""`SqliteStore.changes()`, about what other connections write. The conformance suite covers its own."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

from holdoff.adapters.sqlite import SqliteStore
from holdoff.adapters.sqlite import store as sqlite
from tests.processes import wait_until


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(sqlite, "_LOOK_EVERY", 0.002)


def following(path, check):
    async def main():
        async with SqliteStore(path) as store, SqliteStore(path) as other:
            await other.add("idle", "job")
            async with contextlib.aclosing(store.changes()) as changes, asyncio.timeout(60):
                assert await anext(changes) is None
                await check(store, other, changes)

    asyncio.run(main())
    wait_until(lambda: "holdoff-changes" not in [thread.name for thread in threading.enumerate()])


def test_only_the_keys_that_another_connection_changed_are_reported(tmp_path):
    async def check(store, other, changes):
        await other.save("job", "{}", version=(await other.load("job")).version)
        assert await anext(changes) == "job"
        await other.add("new")
        assert await anext(changes) == "new"
        await store.close()
        await other.delete("job")
        assert await anext(changes) == "job"
        with contextlib.closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as db:
            db.execute("UPDATE records SET data = 'mended by a person' WHERE key = 'new'")
        assert await anext(changes) == "new"

    following(tmp_path / "jobs.db", check)


def test_an_idle_database_has_no_row_read(tmp_path):
    async def check(store, other, changes):
        statements = []
        await store._database.run(lambda db: db.set_trace_callback(statements.append))
        while len(statements) < 5:
            await asyncio.sleep(0.002)
        assert set(statements) == {"PRAGMA data_version"}

    following(tmp_path / "jobs.db", check)


def test_nothing_is_remembered_of_keys_that_the_store_itself_deleted(tmp_path):
    async def check(store, other, changes):
        await store.add("brief")
        assert await anext(changes) == "brief"
        await store.delete("brief")
        assert await anext(changes) == "brief"
        assert set(store._followers[0]._rows) == {"idle", "job"}
        await other.add("brief")
        assert await anext(changes) == "brief"

    following(tmp_path / "jobs.db", check)


def test_a_pause_that_only_a_load_saw_has_its_end_reported(tmp_path, monkeypatch):
    async def check(store, other, changes):
        follower, reported = store._followers[0], []
        follower.report = reported.append
        await other.pause()
        assert (await store.load("job")).paused_until
        reported.clear()
        await other.resume()
        await store._database.run(follower.look)
        assert reported == [None]

    monkeypatch.setattr(sqlite, "_LOOK_EVERY", 3600)
    following(tmp_path / "jobs.db", check)
