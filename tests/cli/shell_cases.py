"""What `status`, `history`, `revive` and `abort` do on any store. Each store's own tests supply the fixture `desk`."""

import asyncio
import json

import pytest

import holdoff
from holdoff import Failure, Reconciler
from holdoff.cli import main
from holdoff.testing import MemoryLauncher

POLICIES = """
[policy.job]
total = 2
backoff = { initial = "1m", max = "1h", jitter = "none" }
classify = { system = ["pod:*", "signal:*"], transient = ["python:ConnectionError"] }

[policy.patient]
extends = "job"
total = 10
"""
OOM = Failure("pod:OOMKilled", "over 2Gi", cause=Failure("signal:KILL"))
PULL = Failure("pod:ImagePullBackOff")


class Desk:
    """A store with a controller's past in it, and a shell. `run` awaits, and `add(name)` makes a key."""

    def __init__(self, store, arguments, run, add, clock, capsys, tmp_path):
        self.store, self.arguments, self.run, self._add = store, arguments, run, add
        self.clock, self.capsys, self.folder, self.keys = clock, capsys, tmp_path, {}
        (tmp_path / "retry.toml").write_text(POLICIES)
        self.policy, self.launcher = holdoff.load(tmp_path / "retry.toml").policy("job"), MemoryLauncher()
        self.reconciler = Reconciler(self.policy, store=store, launcher=self.launcher)

    def add(self, name):
        self.keys[name] = self._add(name)

    def look(self, name):
        return self.run(self.reconciler.reconcile(self.keys[name]))

    def play(self, name, *ends):
        """Each attempt runs for ten seconds, and the next begins when it is due. None is a success."""
        if name not in self.keys:
            self.add(name)
        for end in ends:
            if (result := self.look(name)).phase == "waiting":
                self.clock.advance(result.requeue_after)
                self.look(name)
            self.clock.advance(10)
            self.launcher.end(self.keys[name], end)
            self.look(name)

    def write(self, name, data):
        self.add(name)
        assert self.run(self.store.save(self.keys[name], data, version=self.stored(name).version))

    def stored(self, name):
        return self.run(self.store.load(self.keys[name]))

    def shell(self, command, *arguments, status=0):
        self.capsys.readouterr()
        got = main([command, self.arguments[0], *arguments, *self.arguments[1:]])
        out, self.errors = self.capsys.readouterr()
        assert got == status, out + self.errors
        return out

    def rows(self, *arguments, status=0):
        return [" ".join(line.split()) for line in self.shell(*arguments, status=status).splitlines()]

    def json(self, *arguments, status=0):
        return [json.loads(line) for line in self.shell(*arguments, "--json", status=status).splitlines()]

    def replay(self, name, policy):
        (trace := self.folder / "trace.jsonl").write_text(self.shell("history", name, "--json"))
        assert main(["replay", policy, str(trace), "--config", str(self.folder / "retry.toml"), "--json"]) == 0
        out, self.errors = self.capsys.readouterr()
        return [json.loads(line) for line in out.splitlines()]


def plain_desk(store, arguments, *fixtures):
    def add(name):
        asyncio.run(store.add(name))
        return name

    return Desk(store, arguments, asyncio.run, add, *fixtures)


class ShellCases:
    def test_status_says_what_is_retrying_for_how_long_why_and_when(self, desk):
        desk.play("done", None)
        desk.play("ended", PULL, PULL, PULL)
        desk.play("flaky", OOM, OOM)
        desk.add("fresh")
        desk.clock.advance(30)
        assert desk.rows("status") == [
            "KEY PHASE FAILURES FAILING FOR RETRIES LEFT NEXT TRY WHY",
            "done done 0 - - -",
            "ended gave_up 3 - - - by rule total 1m50s ago; system: pod:ImagePullBackOff",
            "flaky waiting 2 1m40s 0 (total) in 1m30s system: pod:OOMKilled (over 2Gi), caused by signal:KILL",
            "fresh new 0 - - due",
            "4 keys: 1 new, 1 waiting, 1 gave_up, 1 done",
        ]
        assert [row.split()[0] for row in desk.rows("status", "--failing")] == ["KEY", "ended", "flaky", "4"]
        now = desk.clock.utc()
        assert desk.json("status", "flaky") == [
            {
                "key": desk.keys["flaky"],
                "phase": "waiting",
                "attempt": 3,
                "failures": 2,
                "failing_since": now - 100,
                "failing_for": 100,
                "kind": "system",
                "failure": {"code": "pod:OOMKilled", "message": "over 2Gi", "cause": {"code": "signal:KILL"}},
                "retry_at": now + 90,
                "policy": "job",
                "retries_left": 0,
                "nearest_rule": "total",
            }
        ]

    def test_a_damaged_record_is_listed_beside_the_others_and_left_alone(self, desk):
        desk.write("broken", '{"version": 1, "coun')
        desk.play("sound", PULL, PULL, PULL)
        assert [row["phase"] for row in desk.json("status", status=1)] == ["damaged", "gave_up"]
        assert "damaged state record" in desk.rows("status", "--failing", status=1)[1]
        assert desk.shell("history", "broken", status=1) == ""
        assert [row["aborted"] for row in desk.json("abort", "broken", status=1)] == [False]
        assert [row["revived"] for row in desk.json("revive", "--code", "*", status=1)] == [False, True]
        assert desk.stored("broken").data == '{"version": 1, "coun'

    def test_history_replays_as_it_happened_and_under_another_policy(self, desk):
        desk.play("job", OOM, OOM, OOM)
        desk.shell("revive", "job", "--reason", "more memory")
        desk.play("job", OOM)
        desk.clock.advance(60)
        desk.look("job")
        desk.clock.advance(5)
        cause = "system: pod:OOMKilled (over 2Gi), caused by signal:KILL"
        assert desk.rows("history", "job")[1:] == [
            f"2027-01-15T08:00:10Z 1 failed 10s retry in 1m {cause}",
            f"2027-01-15T08:01:20Z 2 failed 10s retry in 2m {cause}",
            f"2027-01-15T08:03:30Z 3 failed 10s gave up by rule total {cause}",
            "2027-01-15T08:03:30Z - revived - - more memory",
            f"2027-01-15T08:03:40Z 4 failed 10s retry in 1m {cause}",
            "2027-01-15T08:04:40Z 5 pending 5s -",
        ]
        for policy, delays in {"job": [60, 120, None, 60], "patient": [60, 120, 240, 480]}.items():
            lines = desk.replay("job", policy)
            assert [line.get("delay") for line in lines if line["event"] == "failed"] == delays
            assert (lines[-1]["event"], lines[-1]["attempt"], desk.errors) == ("started", 5, "")

    @pytest.mark.parametrize(
        ("code", "chosen"), [("pod:*", ["a", "b"]), ("signal:KILL", ["a"]), ("pod:oomkilled ~ 2gi", ["a"])]
    )
    def test_revive_by_code_takes_only_keys_that_gave_up_on_it(self, desk, code, chosen):
        desk.play("a", OOM, OOM, OOM)
        desk.play("b", PULL, PULL, PULL)
        desk.play("retrying", OOM)
        desk.play("stopped", OOM)
        desk.shell("abort", "stopped")
        before = desk.shell("status")
        assert desk.rows("revive", "--code", code, "--dry-run") == [f"{name}: would be revived" for name in chosen]
        assert desk.shell("status") == before
        assert desk.rows("revive", "--code", code) == [f"{name}: revived" for name in chosen]
        assert desk.rows("status", "a")[1] == "a new 0 - - due"
        assert [name for name in desk.keys if desk.stored(name).state.decision.action == "none"] == chosen
        assert (desk.shell("revive", "--code", code, status=1), "no key has given up" in desk.errors) == ("", True)

    def test_abort_keeps_its_reason_and_leaves_ended_work_as_it_is(self, desk):
        desk.play("done", None)
        desk.play("job", OOM)
        assert desk.rows("abort", "job", "done", "--reason", "wrong bucket", status=1) == [
            "job: aborted",
            "done: not aborted, as its phase is done",
        ]
        desk.look("job")
        assert [(row["phase"], row.get("reason")) for row in desk.json("status")] == [
            ("done", None),
            ("aborted", "wrong bucket"),
        ]
        assert desk.replay("job", "patient")[-1]["rule"] == "aborted"

    def test_one_mistyped_key_changes_nothing(self, desk):
        desk.play("job", OOM)
        before = desk.stored("job")
        for command in (["abort", "job", "jbo"], ["revive", "jbo"], ["status", "jbo"], ["history", "jbo"]):
            assert desk.shell(*command, status=1) == ""
            assert "there is no key 'jbo'" in desk.errors
        assert desk.stored("job") == before


def check_a_running_controller_acts(store, *arguments):
    """The launcher reports, and the poll is an hour, so only the store's report can make it look."""

    class Launcher(MemoryLauncher):
        async def changes(self):
            yield None
            await asyncio.Event().wait()

    async def reaches(alive):
        async with asyncio.timeout(60):
            while launcher.alive("job") != alive:
                await asyncio.sleep(0.01)

    async def control():
        policy = holdoff.load().policy("flyte-backend")
        running = asyncio.create_task(Reconciler(policy, store=store, launcher=launcher, poll="1h").run())
        await store.add("job")
        await reaches([1])
        for command, alive in [("abort", []), ("revive", [2]), ("abort", [])]:
            assert await asyncio.to_thread(main, [command, *arguments, "job"]) == 0
            await reaches(alive)
        await store.delete("job")
        async with asyncio.timeout(60):
            while "job" in launcher._discarded:
                await asyncio.sleep(0.01)
        await store.add("job")  # the name is free again
        await reaches([1])
        running.cancel()
        await asyncio.wait([running])
        await store.close()

    launcher = Launcher()
    asyncio.run(control())
