"""What is in a key's way, as `wanted` and the launcher say it, and as the store hears of it."""

import pytest

from holdoff import Backoff, Classify, ConcurrencyLimit, Failure, Observation, Policy, TotalLimit, Unwanted
from tests.drivers.reconciler.rig import Rig


def policy(*parts, **options):
    return Policy(Classify(transient="*"), Backoff(10, 10, jitter="none"), TotalLimit(4), *parts, **options)


def rig_that_is_told(clock, answers, **options):
    async def wanted(key):
        return answers[key]

    return Rig(clock, policy(ConcurrencyLimit(1)), keys=list(answers), wanted=wanted, **options)


def test_an_unwanted_key_keeps_the_reason(clock):
    rig = rig_that_is_told(clock, {"job": Unwanted("its run has ended")})
    assert rig.reconcile().decision.rule == "aborted"
    assert rig.state().history.entries[-1].reason == "its run has ended"


def test_a_key_that_is_unwanted_for_now_holds_no_slot_and_stops_no_attempt(clock):
    not_yet = Unwanted("its run is yet to come", for_now=True)
    rig = rig_that_is_told(clock, answers := {"job": not_yet, "other": True}, poll=7)
    held = rig.reconcile()
    assert (held.phase, held.held_by, held.requeue_after) == ("held", "wanted", 7)
    assert held.obstacle.message == "its run is yet to come"
    rig.reconcile("other")
    answers.update(job=True, other=not_yet)
    assert (rig.reconcile("other").phase, rig.alive()) == ("pending", ["other"])
    rig.launcher.end("other")
    assert rig.reconcile("other").decision.action == "done"
    assert (rig.reconcile().phase, rig.state().decision.attempts) == ("pending", 0)


def test_the_store_hears_of_an_obstacle_and_may_ask_for_another_look(clock):
    rig, heard, full = Rig(clock, policy()), [], Failure("pod:Unschedulable", "no node has room")

    async def observe(key, attempt):
        return Observation("pending", obstacle=full)

    async def after_reconcile(key, result):
        heard.append((key, result.obstacle))
        return len(heard) == 1

    rig.launcher.observe, rig.store.after_reconcile = observe, after_reconcile
    rig.restart()
    assert [rig.reconcile().requeue_after for _ in range(2)] == [0, 1]
    assert (heard, rig.state().decision.attempts) == ([("job", full)] * 2, 0)


def test_a_launcher_may_say_why_an_attempt_does_not_stop(clock):
    rig, lost = Rig(clock, policy(attempt_timeout=5)), Failure("pod:NodeLost", place="node-b")

    async def obstacle(key):
        return lost

    rig.launcher.stuck, rig.launcher.obstacle = True, obstacle
    assert rig.reconcile().obstacle is None
    assert rig.reconcile(after=5).obstacle == clock.run(rig.reconciler.abort("job")).obstacle == lost


@pytest.mark.parametrize("how", ["abort", "time-out"])
def test_a_cached_answer_is_checked_before_an_attempt_is_written_off(clock, how):
    async def stale(key, attempt):
        return Observation("pending")

    rig = Rig(clock, policy(progress_timeout=60))
    rig.launcher.observe, rig.launcher.observe_fresh = stale, rig.launcher.observe
    rig.reconcile()
    rig.launcher.end("job")
    assert rig.reconcile(after=59).phase == "pending"
    result = clock.run(rig.reconciler.abort("job")) if how == "abort" else rig.reconcile(after=1)
    assert (result.decision.action, result.decision.attempts) == ("done", 0)
