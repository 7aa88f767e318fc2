"""What the SQLite and PostgreSQL stores both do. `another()` makes a store on the test's file or table."""

import asyncio
import contextlib
import math

import pytest

from holdoff.testing import check_store
from tests.testing.test_conformance import key_maker


def using(stores, check):
    async def main():
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(90):
            await check(*[await stack.enter_async_context(store) for store in stores])

    asyncio.run(main())


async def versions_in(store):
    return {key: stored.version async for key, stored in store.records()}


class StoreCases:
    def test_a_pause_is_kept_comes_with_each_load_and_is_reported(self, another):
        async def check(store, shell):
            await store.add("job")
            async with contextlib.aclosing(store.changes()) as changes:
                assert (await anext(changes), await store.paused_until()) == (None, None)
                for change, until in (shell.pause(), math.inf), (store.pause(until=5.5), 5.5), (shell.resume(), None):
                    await change
                    assert await anext(changes) is None
                    await store.close()
                    assert ((await store.load("job")).paused_until, await store.paused_until()) == (until, until)
            with pytest.raises(ValueError, match="until"):
                await store.pause(until=math.nan)

        using([another(), another(create=False)], check)

    def test_only_records_that_are_unchanged_are_pruned(self, another):
        async def check(store):
            await store.add("old", "revived", "unnamed")
            seen = await versions_in(store)
            await store.save("revived", "{}", version=seen["revived"])
            assert await store.delete_unchanged({"old": seen["old"], "revived": seen["revived"], "no": ""}) == ["old"]
            assert (await store.keys(), await store.delete_unchanged({})) == (["revived", "unnamed"], [])

        using([another()], check)

    def test_each_save_of_a_batch_gets_its_own_answer(self, another):
        async def check(store):
            await store.add(*(keys := [f"key-{n}" for n in range(600)]))
            seen = await versions_in(store)
            saves = [store.save(key, f'of "{key}" \\ \u00e9', version=seen[key]) for key in keys[2:]]
            odd = [("key-0", "first", seen["key-0"]), ("key-0", "second", seen["key-0"]), ("key-1", "", "stale")]
            odd += [("none", "", ""), ("key-1", "\ud800", seen["key-1"])]
            saves += [store.save(key, data, version=version) for key, data, version in odd]
            *plain, first, second, stale, missing, bad = await asyncio.gather(*saves, return_exceptions=True)
            assert (set(plain), {first, second}, stale, missing) == ({True}, {True, False}, False, False)
            assert isinstance(bad, ValueError)
            expected = ["first" if first else "second", None, *(f'of "{key}" \\ \u00e9' for key in keys[2:])]
            assert [stored.data for stored in await asyncio.gather(*map(store.load, keys))] == expected

        using([another()], check)

    def test_a_save_that_is_cancelled_as_it_waits_is_not_made_and_spoils_no_other(self, another):
        async def check(store):
            await store.add("a", "b")
            seen = await versions_in(store)
            cancelled = store.save("a", "{}", version=seen["a"])
            waiting = cancelled.send(None)
            waiting.cancel()
            cancelled.close()
            assert await store.save("b", "{}", version=seen["b"])
            assert (await store.load("a")).data is None

        using([another()], check)

    @pytest.mark.parametrize("steps", range(1, 5))
    def test_it_still_answers_after_a_shutdown_has_cancelled_every_task(self, another, steps):
        async def check(store):
            await store.add("job")
            before = asyncio.all_tasks()
            loading = asyncio.create_task(store.load("job"))
            for _ in range(steps):
                await asyncio.sleep(0)
            for task in (tasks := {loading} | asyncio.all_tasks() - before):
                task.cancel()
            assert await store.load("job")
            await asyncio.wait(tasks)

        using([another()], check)

    @pytest.mark.parametrize("version", [1, 2])
    def test_a_stored_sample_is_read_as_it_is_and_upgraded_by_the_first_write(self, another, put_sample, version):
        async def check(shell, other_shell):
            records = [each async for each in shell.records()]
            assert [stored.state.counted > 0 for _, stored in records] == [True, False]
            assert (await shell.load("new")).paused_until == (None if version == 1 else math.inf)
            await shell.pause(until=5)
            assert (await other_shell.load("new")).paused_until == 5
            assert [each async for each in shell.records()] == records
            assert await shell.identity() == await other_shell.identity()
            await shell.resume()
            await check_store(shell, new_key=key_maker(shell), delete=shell.delete)

        put_sample(version)
        using([another(create=False), another(create=False)], check)
