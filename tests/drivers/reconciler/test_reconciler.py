"""One reconciler, call by call, and its loop."""

import asyncio
import logging
from datetime import UTC, datetime

import pytest

import holdoff
from holdoff import ConsecutiveLimit, Deadline, Failure, Observation, Reconciled, State, StateError, Stored
from tests.drivers.reconciler.rig import DOWN, Rig
from tests.support import policy


@pytest.fixture
def rig(clock):
    return Rig(clock, policy(wait=10))


def test_a_retry_is_launched_at_its_stored_time_and_no_sooner(rig):
    assert rig.reconcile().requeue_after == 1
    assert rig.fail().requeue_after == 10
    rig.restart()
    assert rig.reconcile(after=9).requeue_after == 1
    rig.reconcile(after=1)
    assert rig.launcher.times == [0, 10]


def test_an_end_is_cleaned_up_and_stands(rig):
    rig.reconcile()
    done = rig.fail(failure=None)
    assert (done.decision.action, done.requeue_after) == ("done", None)
    assert rig.clock.run(rig.launcher.observe("job", 1)) is None
    assert rig.reconcile() == rig.clock.run(rig.reconciler.abort("job")) == done
    assert not rig.clock.run(rig.reconciler.revive("job"))
    assert rig.launcher.launched == [("job", 1)]


def test_a_deleted_key_is_looked_at_until_its_attempt_is_gone(rig):
    rig.reconcile()
    rig.clock.run(rig.store.delete("job"))
    rig.launcher.stuck = True
    assert rig.reconcile().requeue_after == 1
    rig.launcher.stuck = False
    assert rig.reconcile() == Reconciled(holdoff.Decision(), None)
    assert (rig.alive(), rig.clock.run(rig.store.keys())) == ([], [])


def test_a_recorded_attempt_that_vanishes_fails_as_gone(rig):
    rig.reconcile()
    rig.launcher._attempts.clear()
    assert (rig.reconcile().decision.failure.code, rig.state().tallies) == ("launch:gone", {"transient": 1})


def test_an_attempt_s_own_times_count_and_not_when_it_was_read(clock):
    rig = Rig(clock, policy(ConsecutiveLimit(1, min_progress=60), wait=0, retries=9))
    rig.reconcile()
    for runs_for, action in [(60, "retry"), (60, "retry"), (59, "give_up")]:
        rig.launcher.progress("job")
        clock.advance(runs_for)
        rig.launcher.end("job", DOWN)
        assert rig.reconcile(after=1000).decision.action == action


def test_a_failed_launch_is_counted_and_repeated_under_the_same_number(rig):
    rig.launcher.errors = [ConnectionError()]
    assert rig.reconcile().requeue_after == 10
    rig.reconcile(after=10)
    assert (rig.launcher.launched, rig.state().tallies) == ([("job", 1)], {"transient": 1})


def test_a_launch_error_classed_success_means_launched(rig):
    rig.clock.run(rig.launcher.launch("job", 1))
    rig.launcher.errors = [FileExistsError()]
    assert (rig.reconcile().decision.action, rig.state().started, rig.alive()) == ("none", 1, ["job"])


def test_giving_up_on_a_launch_discards_what_it_may_have_started(rig):
    rig.clock.run(rig.launcher.launch("job", 1))
    rig.launcher.errors = [PermissionError()]
    assert (rig.reconcile().decision.rule, rig.alive()) == ("fatal", [])


def test_a_launch_that_hangs_times_out(clock):
    rig = Rig(clock, policy(attempt_timeout=5))
    rig.launcher.launch = lambda key, attempt: asyncio.Event().wait()
    assert (rig.reconcile().decision.failure.code, clock.now()) == ("timeout:attempt", 5)


def test_endless_conflicts_hand_control_back_and_cost_no_retry(rig):
    async def refuse(key, data, *, version):
        return False

    rig.store.save = refuse
    assert rig.reconcile() == Reconciled(holdoff.Decision(), 0)
    assert rig.launcher.launched == [("job", 1)]
    with pytest.raises(RuntimeError, match="conflicts"):
        rig.clock.run(rig.reconciler.abort("job"))


def test_abort_stops_the_attempt_and_revive_starts_a_later_one_with_no_counts(rig):
    rig.reconcile()
    rig.fail()
    rig.reconcile(after=10)
    rig.launcher.stuck = True
    aborted = rig.clock.run(rig.reconciler.abort("job"))
    assert (aborted.decision.rule, aborted.requeue_after) == ("aborted", 1)
    assert rig.clock.run(rig.reconciler.revive("job"))
    rig.reconcile()
    assert rig.launcher.alive("job") == [2]
    rig.launcher.stuck = False
    rig.reconcile()
    assert (rig.launcher.alive("job"), rig.state().tallies) == ([3], {})
    assert not rig.clock.run(rig.reconciler.revive("job"))


@pytest.mark.parametrize("ends", ["before the launch", "while it runs", "in backoff"])
def test_nothing_runs_for_work_that_is_no_longer_wanted(clock, ends):
    async def wanted(key):
        return not run_has_ended

    rig, run_has_ended = Rig(clock, policy(), wanted=wanted), False
    if ends != "before the launch":
        rig.reconcile()
    if ends == "in backoff":
        rig.fail()
    launched, run_has_ended = list(rig.launcher.launched), True
    assert rig.reconcile(after=100).decision.rule == "aborted"
    assert (rig.alive(), rig.launcher.launched) == ([], launched)


@pytest.mark.parametrize(("runs", "limit", "code"), [(False, 20, "timeout:progress"), (True, 50, "timeout:attempt")])
def test_time_outs_survive_a_restart_and_wait_for_the_attempt_to_stop(clock, runs, limit, code):
    rig = Rig(clock, policy(attempt_timeout=50, progress_timeout=20), poll=100)
    rig.reconcile()
    if runs:
        rig.launcher.progress("job")
    rig.restart()
    rig.launcher.stuck = True
    assert rig.reconcile(after=5).requeue_after == limit - 5
    assert rig.reconcile(after=limit - 5).decision.failure.code == code
    rig.reconcile(after=100)
    assert rig.launcher.alive("job") == [1]
    rig.launcher.stuck = False
    rig.reconcile()
    assert (rig.launcher.alive("job"), rig.state().tallies) == ([2], {"transient": 1})


def test_a_deadline_that_passes_while_the_controller_is_down_stops_the_retry(clock):
    rig = Rig(clock, policy(Deadline(60)))
    rig.reconcile()
    rig.fail()
    decision = rig.reconcile(after=60).decision
    assert (decision.rule, decision.failure, rig.launcher.launched) == ("deadline", DOWN, [("job", 1)])


@pytest.mark.parametrize("recorded", [True, False])
def test_a_deadline_interrupts_no_attempt(clock, recorded):
    rig = Rig(clock, policy(Deadline(60)))
    rig.reconcile()
    rig.fail()
    clock.advance(1)
    clock.run(rig.reconciler.reconcile("job") if recorded else rig.launcher.launch("job", 2))
    rig.reconcile(after=1000)
    assert rig.fail(failure=None).decision.action == "done"


def test_a_clock_that_steps_back_does_not_lengthen_a_wait(clock, caplog):
    offset = 0
    rig = Rig(clock, policy(wait=10), clock=lambda: clock.utc() + offset)
    rig.reconcile()
    rig.fail()
    offset = -3600
    assert rig.reconcile().requeue_after == 10
    rig.reconcile(after=10)
    assert (rig.launcher.times, rig.state().tallies) == ([0, 10], {"transient": 1})
    assert caplog.messages == ["the clock is 1h behind the record of 'job'"]


def test_a_clock_that_steps_back_does_not_put_off_a_time_out(clock):
    offset = 0
    rig = Rig(clock, policy(attempt_timeout=30), clock=lambda: clock.utc() + offset)
    rig.reconcile()
    offset = -3600
    rig.reconcile()
    assert rig.reconcile(after=30).decision.failure.code == "timeout:attempt"


def test_a_clock_that_leaps_ahead_loses_no_count(rig):
    rig.reconcile()
    for _ in range(3):
        rig.fail()
        rig.reconcile(after=1e9)
    assert rig.fail().decision.rule == "total"


def test_a_live_policy_applies_to_the_counts_already_stored(clock, tmp_path):
    text = '[policy.p]\ntotal = {}\nbackoff = 0\nclassify.transient = "UNAVAILABLE"'
    (path := tmp_path / "retry.toml").write_text(text.format(100))
    rig = Rig(clock, (config := holdoff.load(path)).live("p"))
    rig.reconcile()
    assert [rig.fail().decision.action for _ in range(3)] == ["retry"] * 3
    path.write_text(text.format(2))
    config.reload()
    assert (rig.fail().decision.count, rig.state().decision.limit) == (4, 2)


def test_each_decision_is_logged_once(clock, caplog):
    caplog.set_level(logging.INFO, "holdoff")
    rig = Rig(clock, policy(retries=1))
    for _ in range(2):
        rig.reconcile(after=1)
        rig.fail()
        rig.reconcile()
    assert [message.split(": ")[1][:7] for message in caplog.messages] == ["retry i", "gave up"]


def test_a_damaged_record_is_an_error_and_is_left_alone(rig):
    rig.store._records["job"] = damaged = Stored('{"version": 1}', "v")
    for call in (rig.reconciler.reconcile, rig.reconciler.abort, rig.reconciler.revive):
        with pytest.raises(StateError, match="key 'job': damaged"):
            rig.clock.run(call("job"))
    assert (rig.store._records["job"], rig.launcher.launched) == (damaged, [])


def test_only_the_current_attempt_of_unfinished_work_is_current():
    aborted, _ = policy().step(State(2), holdoff.Aborted(), 0)
    records = [None, State(2).to_json(), aborted.to_json()]
    assert [[n for n in range(5) if Stored(data, "v").is_current(n)] for data in records] == [[1], [3], []]


def test_observations_are_checked():
    assert Observation("Running", started_at=datetime.fromtimestamp(5, UTC)) == Observation("running", None, 5)
    for arguments, message in [
        (["runing"], "did you mean 'running'"),
        (["failed"], "needs a Failure"),
        (["failed", DOWN, "2026-01-01T00:00:00Z"], "started_at"),
        (["failed", DOWN, 1, float("nan")], "finished_at"),
    ]:
        with pytest.raises(ValueError, match=message):
            Observation(*arguments)


def test_a_store_or_a_launcher_that_lacks_a_method_is_refused(rig):
    with pytest.raises(TypeError, match="the store has no load method"):
        holdoff.Reconciler(policy(), store=rig.launcher, launcher=rig.store)


def test_run_ends_every_key_and_reports_each_once(clock):
    rig, ended = Rig(clock, policy(), ["good", "flaky", "bad", "fatal"]), []
    fates = {"flaky": [DOWN, None], "bad": [DOWN] * 4, "fatal": [Failure("NOT_FOUND")], "good": [None]}
    rig.run(lambda key, n: fates[key][n - 1], workers=1, on_end=lambda key, it: ended.append((key, it.rule)))
    assert ended == [("good", None), ("fatal", "fatal"), ("flaky", None), ("bad", "total")]


def test_run_outlasts_an_outage_of_the_store_at_no_cost_to_the_key(rig, caplog):
    async def load(key, works=rig.store.load):
        if 0 < rig.clock.now() < 600:
            raise OSError("the store is down")
        return await works(key)

    rig.store.load = load
    caplog.set_level("INFO", "holdoff")
    rig.run()
    assert (rig.state().decision.action, rig.state().tallies) == ("done", {})
    assert {message.split(":")[0] for message in caplog.messages} == {"could not reconcile 'job'"}
    assert "the store is down" in caplog.text


def test_run_finishes_the_other_keys_before_it_raises_for_a_damaged_record(clock):
    rig = Rig(clock, policy(), ["damaged", "job"])
    rig.store._records["damaged"] = Stored("{", "v")
    with pytest.raises(StateError, match="key 'damaged'"):
        rig.run()
    assert rig.state().decision.action == "done"


def test_a_watch_wakes_its_key_at_once(clock):
    rig, ended = Rig(clock, policy(), poll=1000), []

    async def watch():
        yield "job"
        await asyncio.sleep(7)
        yield "job"

    async def on_end(key, decision):
        ended.append(clock.now())

    rig.run(keys=watch(), on_end=on_end)
    assert ended == [7]


def test_a_hook_that_raises_stops_nothing(clock, caplog):
    Rig(clock, policy(), ["a", "b"]).run(on_end=lambda key, decision: 1 / 0)
    assert caplog.text.count("ZeroDivisionError") == 2


def test_cancelling_run_leaves_attempts_for_the_next_controller(rig):
    with pytest.raises(TimeoutError):
        rig.clock.run(asyncio.wait_for(rig.reconciler.run(["job"]), 5))
    rig.restart()
    rig.run()
    assert (rig.launcher.launched, rig.state().decision.action) == ([("job", 1)], "done")


def test_one_string_is_not_taken_for_keys(rig):
    with pytest.raises(TypeError, match="not one string"):
        rig.run(keys="job")


@pytest.mark.parametrize("watched", [False, True])
def test_a_key_that_is_not_text_is_refused_and_not_retried_for_ever(rig, watched):
    async def watch():
        yield 7

    with pytest.raises(TypeError, match="a key must be text, not int"):
        rig.run(keys=watch() if watched else ["job", 7])
    assert rig.launcher.launched == []


def test_run_hears_of_an_abort_during_a_backoff(clock):
    rig, ended = Rig(clock, policy(wait=1000), ["job", "not given"]), []
    rig.reconcile()
    rig.fail()

    async def main():
        run = rig.reconciler.run(["job"], on_end=lambda key, decision: ended.append((key, decision.rule, clock.now())))
        running = asyncio.create_task(run)
        await asyncio.sleep(5)
        await rig.reconciler.abort("not given")
        await rig.reconciler.abort("job")
        await running
        await rig.reconciler.abort("job")

    clock.run(main())
    assert ended == [("job", "aborted", 5)]
