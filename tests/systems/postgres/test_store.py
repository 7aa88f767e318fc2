"""`PostgresStore` on a real server."""

import asyncio
import contextlib
import random
import signal
import string
import subprocess
import traceback

import psycopg
import pytest

from holdoff import Backoff, Classify, Failure, Policy, Reconciler, StateError, TotalLimit, cli
from holdoff.adapters.postgres import PostgresStore
from holdoff.testing import check_store
from tests.adapters.store_cases import StoreCases
from tests.drivers.reconciler.test_changes import Launcher
from tests.servers.relay import refusing_port
from tests.support import SAMPLES
from tests.testing.test_conformance import key_maker


def run(work):
    return asyncio.run(asyncio.wait_for(work, 90))


async def until(holds):
    while not holds():
        await asyncio.sleep(0.01)


def test_it_conforms(store):
    run(check_store(store, new_key=key_maker(store), delete=store.delete, add_again=store.add))


class TestOnPostgres(StoreCases):
    @pytest.fixture
    def another(self, url):
        return lambda **options: PostgresStore(url, timeout=60, **options)

    @pytest.fixture
    def put_sample(self, sql):
        return lambda version: sql((SAMPLES / f"store-v{version}.postgres.sql").read_text())


def test_it_conforms_where_transactions_are_serializable(url):
    store = PostgresStore(url + "%20-cdefault_transaction_isolation%3Dserializable")
    run(check_store(store, new_key=key_maker(store), delete=store.delete))
    run(store.close())


def test_replicas_that_start_at_once_make_one_table(url, store):
    async def start(keys):
        async with PostgresStore(url) as replica:
            await replica.add(*keys)

    async def main():
        await asyncio.gather(*(start(keys[::step]) for step in (1, -1) * 4))

    keys = [f"key-{n:04}" for n in range(1100)]
    run(main())
    assert run(store.keys()) == keys


def test_keys_are_text_and_are_listed_in_order(store):
    async def listed():
        return [key async for key, _ in store.records()]

    keys = ["", "x'; DROP TABLE holdoff_records; --", "%s {} {a,b}", "NULL", "Z", "\u00e9\U0001f600", '"\\']
    run(store.add(*keys, *(many := [f"key-{n}" for n in range(1100)])))
    assert run(listed()) == sorted(keys + many)
    assert all(run(store.load(key)).data is None for key in keys)


@pytest.mark.parametrize("key", ["a\0b", "\ud800"], ids=["null", "surrogate"])
def test_a_key_that_cannot_be_held_is_refused_and_spoils_no_other_load(store, key):
    async def both():
        return await asyncio.gather(store.load(key), store.load("job"))

    with pytest.raises(ValueError, match="cannot hold the key"):
        run(store.add("other", key))
    run(store.add("job"))
    assert ([each is None for each in run(both())], run(store.keys())) == ([True, False], ["job"])


def test_a_key_that_is_too_long_is_refused_by_name_and_the_longest_works(store):
    longest = "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=2692))  # it does not compress
    with pytest.raises(ValueError, match=f"the key '{longest[:9]}.*: it has 2693 bytes, and the most is 2692"):
        run(store.add("other", longest[:-1] + "\u00e9"))
    run(store.add(longest))
    assert run(store.save(longest, "{}", version=run(store.load(longest)).version))
    assert run(store.keys()) == [longest]


def test_a_row_that_someone_has_locked_holds_up_no_other_save(store, url):
    async def main():
        await store.add("locked", "free")
        versions = {key: stored.version async for key, stored in store.records()}
        with psycopg.connect(url) as rival:
            rival.execute("SELECT FROM holdoff_records WHERE key = 'locked' FOR UPDATE")
            saves = {key: asyncio.create_task(store.save(key, "{}", version=versions[key])) for key in versions}
            assert (await saves["free"], saves["locked"].done()) == (True, False)
        assert await saves["locked"]

    run(main())


def test_a_table_that_is_made_anew_is_another_store(store, url, sql):
    run(store.add("job"))
    sql("DROP TABLE holdoff_records")
    run((new := PostgresStore(url)).add("other"))
    for _ in range(2):
        with pytest.raises(FileNotFoundError, match="another store has taken the place of holdoff_records"):
            run(store.load("job"))
        run(store.close())
    assert run(new.identity()) != run(store.identity())
    run(new.close())


def test_only_the_owner_upgrades_a_table_and_its_other_roles_go_on(url, sql):
    sql((SAMPLES / "store-v1.postgres.sql").read_text())
    ((schema,),) = sql("SELECT current_schema()")
    sql(f"CREATE ROLE app LOGIN; GRANT USAGE ON SCHEMA {schema} TO app; GRANT ALL ON holdoff_records TO app")
    app = PostgresStore(url.replace("test@", "app@"))
    with pytest.raises(PermissionError, match="schema version 1, and this role may not upgrade it"):
        run(app.load("new"))
    assert cli.main(["resume", url]) == 0
    run(app.pause(until=5))
    assert run(app.load("new")).paused_until == 5
    run(app.close())


def test_what_a_person_writes_is_reported_and_gets_a_new_version(store, sql, monkeypatch):
    monkeypatch.setattr("holdoff.adapters.postgres.changes._ECHO_WITHIN", 60)  # so that it never turns to polling

    async def main():
        async with contextlib.aclosing(store.changes()) as changes:
            assert await anext(changes) is None
            sql("INSERT INTO holdoff_records (key) VALUES ('job')")
            assert await anext(changes) == "job"
            before = await store.load("job")
            sql("UPDATE holdoff_records SET data = 'mended'")
            assert await anext(changes) == "job"
            assert not await store.save("job", "stale", version=before.version)
            sql("INSERT INTO holdoff_records (key) VALUES (repeat('x', 9000))")  # too long for a report
            assert await anext(changes) is None
            sql("TRUNCATE holdoff_records")
            assert await anext(changes) is None

    run(main())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["shutdown", "crash"])
def test_a_controller_outlasts_a_restart_of_the_server(server, store, url, how, caplog):
    async def main():
        policy = Policy(Classify(system="signal:KILL"), TotalLimit(1), Backoff(0))
        running = asyncio.create_task(Reconciler(policy, store=store, launcher=launcher, poll="1h").run())
        await store.add("job")
        await until(lambda: launcher.alive("job") and launcher.listener)
        await asyncio.to_thread(server.stop, how)
        try:
            launcher.end("job", Failure("signal:KILL"))
            await until(lambda: "could not reconcile" in caplog.text)
        finally:
            await asyncio.to_thread(server.start)
        await until(lambda: launcher.alive("job") == [2])
        async with PostgresStore(url) as other:
            await other.add("later")
        await until(lambda: launcher.alive("later"))  # so it listens again
        running.cancel()
        await asyncio.wait([running])
        assert (await store.load("job")).state.tallies == {"system": 1}

    launcher = Launcher()
    run(main())
    assert launcher.launched == [("job", 1), ("job", 2), ("later", 1)]


def test_the_first_call_after_a_restart_succeeds(server, store):
    run(store.add("job"))
    version = run(store.load("job")).version
    server.stop()
    server.start()
    assert run(store.save("job", "{}", version=version))


def test_a_call_that_is_kept_waiting_times_out_and_frees_its_thread(url):
    run((store := PostgresStore(url, timeout=2)).add("job"))

    async def stuck():
        return await asyncio.gather(*(store.delete("other") for _ in range(6)), return_exceptions=True)

    with psycopg.connect(url) as rival:
        rival.execute("LOCK holdoff_records IN SHARE MODE")
        assert [str(error).endswith("did not answer within 2s") for error in run(stuck())] == [True] * 6
        assert run(store.keys()) == ["job"]
    run(store.close())


def test_a_table_that_vanishes_does_not_come_back_empty(store, sql):
    run(store.add("job"))
    sql("DROP TABLE holdoff_records")
    for _ in range(2):
        with pytest.raises(OSError, match="holdoff_records"):
            run(store.load("job"))
        run(store.close())


@pytest.mark.parametrize(("comment", "problem"), [("", "is not holdoff's"), ("holdoff records, schema 3", "upgrade")])
def test_another_table_is_left_alone(store, sql, comment, problem):
    sql(f"CREATE TABLE holdoff_records (key text); COMMENT ON TABLE holdoff_records IS '{comment}'")
    with pytest.raises(StateError, match=problem):
        run(store.add("job"))
    assert sql("SELECT * FROM holdoff_records") == []


def test_no_password_is_in_a_traceback():
    with refusing_port() as port:
        store = PostgresStore(f"postgresql://app:hunter2@127.0.0.1:{port}/jobs")
        with pytest.raises(ConnectionError, match=f"postgresql://127.0.0.1:{port}/jobs: ") as raised:
            run(store.load("job"))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None


def test_a_restored_dump_is_reported_though_its_rows_fire_no_trigger(server, store, url, sql, monkeypatch):
    monkeypatch.setattr("holdoff.adapters.postgres.changes._ECHO_EVERY", 0.5)
    run(store.add("job"))
    ((schema,),) = sql("SELECT current_schema()")
    dump = subprocess.check_output(["pg_dump", "--clean", f"--schema={schema}", server.url()])

    async def main():
        await store.delete("job")
        async with contextlib.aclosing(store.changes()) as changes:
            assert await anext(changes) is None
            restore = ["psql", "-Xq", "--single-transaction", "--file=-", server.url()]
            subprocess.run(restore, input=dump, check=True, capture_output=True)
            assert await anext(changes) in (None, "job")  # the key, if a slow echo has made it turn to polling
            assert await store.load("job") is not None

    run(main())


@pytest.mark.parametrize("loss", ["DROP TABLE", "TRUNCATE"])
def test_records_that_are_restored_alone_are_refused(store, url, sql, loss):
    run(store.add("job"))
    sql(f"{loss} holdoff_records_store")
    with pytest.raises(FileNotFoundError, match=r"holdoff_records_store is missing or empty\. It must be restored"):
        run(PostgresStore(url).load("job"))
