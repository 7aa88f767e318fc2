"""A policy for each key, work that succeeds as it is called off, and the gauges."""

import asyncio

import pytest

import holdoff
from holdoff import Backoff, Classify, ConcurrencyLimit, Policy, TotalLimit
from tests.drivers.reconciler.rig import DOWN, Rig


def policy(*parts):
    return Policy(Classify(transient="UNAVAILABLE"), Backoff(10, 10, jitter="none"), TotalLimit(4), *parts, name="jobs")


@pytest.mark.parametrize("is_async", [False, True])
def test_each_key_has_its_own_retries_and_all_share_the_gates(clock, is_async):
    shared, ended = policy(ConcurrencyLimit(1)), {}

    def policy_for(key):
        return shared.replace(TotalLimit(int(key)))

    async def later(key):
        return policy_for(key)

    rig = Rig(clock, later if is_async else policy_for, keys=["0", "2", "5"])
    rig.run(lambda key, attempt: DOWN, on_end=lambda key, decision: ended.update({key: decision.attempts}))
    assert (ended, rig.most_alive) == ({"0": 1, "2": 3, "5": 6}, 1)


def test_a_function_that_gives_no_policy_costs_no_retry(clock):
    rig = Rig(clock, lambda key: "flyte-backend")
    with pytest.raises(TypeError, match="expected a Policy"):
        rig.reconcile()
    assert rig.state() == holdoff.State()


@pytest.mark.parametrize("by", ["wanted", "abort"])
@pytest.mark.parametrize(("end", "action"), [(None, "done"), (DOWN, "give_up")])
def test_an_attempt_that_has_succeeded_is_recorded_so_though_its_run_has_ended(clock, by, end, action):
    answers = [True]

    async def wanted(key):
        return answers[0]

    rig = Rig(clock, policy(), wanted=wanted)
    rig.reconcile()
    rig.launcher.end("job", end)
    answers[0] = by != "wanted"
    result = rig.reconcile() if by == "wanted" else clock.run(rig.reconciler.abort("job"))
    assert (result.decision.action, result.decision.attempts) == (action, 0)


def test_an_abort_is_recorded_while_the_launcher_is_down(clock):
    async def observe(key, attempt):
        raise ConnectionError

    rig = Rig(clock, policy())
    rig.reconcile()
    rig.launcher.observe = observe
    with pytest.raises(ConnectionError):
        clock.run(rig.reconciler.abort("job", "wrong bucket"))
    del rig.launcher.observe
    assert (rig.reconcile().decision.rule, rig.state().history.entries[-1].reason) == ("aborted", "wrong bucket")


def test_a_result_says_why_the_key_is_not_running(clock):
    rig = Rig(clock, policy(ConcurrencyLimit(1, name="pods")), keys=["job", "next"])
    seen = [rig.reconcile(), rig.reconcile("next")]
    rig.launcher.progress("job")
    seen += [rig.reconcile(), rig.fail()]
    rig.reconcile("next")
    rig.launcher.stuck = True
    seen += [clock.run(rig.reconciler.abort(key)) for key in ("next", "job")]
    assert [result.phase for result in seen] == ["pending", "held", "running", "waiting", "stopping", "ended"]
    assert [result.held_by for result in seen if result.held_by] == ["concurrency.pods"]


def phases(points):
    return {point.attributes["holdoff.phase"]: point.value for point in points("holdoff.keys")}


def worst(points, name):
    (point,) = points(f"holdoff.keys.{name}")
    assert point.attributes == {"holdoff.policy": "jobs"}
    return point.value


def test_a_key_is_failing_through_restarts_until_an_attempt_has_run_for_ten_minutes(clock, points):
    rig = Rig(clock, policy(), poll="1h")
    rig.reconcile()
    clock.advance(100)
    rig.fail()
    rig.reconcile(after=10)
    rig.launcher.progress("job")
    rig.reconcile()
    clock.advance(50)
    rig.fail()
    rig.restart()
    rig.reconcile(after=10)
    rig.launcher.progress("job")
    rig.reconcile()
    clock.advance(500)
    assert (phases(points), worst(points, "oldest_failing"), worst(points, "nearest_limit")) == (
        {"running": 1},
        570,
        0.5,
    )
    clock.advance(100)
    assert worst(points, "oldest_failing") == 0
    rig.fail()
    clock.advance(5)
    assert (phases(points), worst(points, "oldest_failing")) == ({"waiting": 1}, 5)


def test_a_key_that_has_ended_or_is_no_longer_looked_at_leaves_the_gauges(clock, points):
    rig = Rig(clock, policy(), keys=["job", "taken over"])
    for key in rig.keys:
        rig.reconcile(key)
    rig.fail(failure=None)
    assert phases(points) == {"pending": 1}
    clock.advance("1h")
    assert phases(points) == {}


def test_a_healthy_key_is_no_waiting_item_of_a_queue(clock, points):
    rig = Rig(clock, policy())

    async def main():
        running = asyncio.create_task(rig.reconciler.run(rig.keys))
        await asyncio.sleep(5)
        seen = phases(points), points("holdoff.queue.items")
        running.cancel()
        return seen

    assert clock.run(main()) == ({"pending": 1}, [])


def test_a_key_that_runs_on_another_machine_is_no_trouble_here(clock, points):
    rig = Rig(clock, policy())
    rig.launcher.local_to = "there"
    rig.restart()
    rig.reconcile()
    owner, rig.launcher.local_to = rig.reconciler, "here"
    rig.restart()
    with pytest.raises(RuntimeError, match="belongs to there"):
        rig.reconcile()
    assert phases(points) == {"pending": 1, "elsewhere": 1}, owner
