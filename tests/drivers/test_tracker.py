import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import holdoff
from holdoff import State, Tracker
from tests.support import policy


def test_keys_count_apart_and_success_drops_the_key(clock):
    tracker = Tracker(policy())
    assert [tracker.failed(key, ConnectionError()).delay for key in "aab"] == [1, 2, 1]
    assert tracker.succeeded("a").action == tracker.failed("b", FileExistsError()).action == "done"
    assert (len(tracker), "a" in tracker, tracker.state("a")) == (0, False, State())


def test_a_give_up_stands_until_forget():
    tracker, error = Tracker(policy(retries=0)), ConnectionError()
    decision = tracker.failed("a", error)
    assert tracker.succeeded("a") == tracker.started("a") == decision
    assert decision.rule == "total"
    tracker.forget("a")
    assert tracker.started("a").action == "none"


def test_a_stale_success_does_not_reset_the_counts():
    tracker = Tracker(policy())
    tracker.failed("a", ConnectionError(), attempt=2)
    tracker.succeeded("a", attempt=1)
    assert tracker.failed("a", ConnectionError(), attempt=3).delay == 2


def test_the_clock_and_the_randomness_are_passed_in():
    def retry_at():
        tracker = Tracker(holdoff.load().policy("grpc"), clock=lambda: 50, rng=random.Random(7))
        return tracker.failed("a", holdoff.Failure("UNAVAILABLE")).retry_at

    assert 50.05 < retry_at() == retry_at() < 50.1


def test_idle_keys_are_dropped_only_on_request_and_never_during_their_backoff(clock):
    keeping, dropping = Tracker(policy(wait=100)), Tracker(policy(wait=100), forget_idle=10)
    for tracker in (keeping, dropping):
        tracker.started("idle")
        tracker.failed("waiting", ConnectionError())
    for seconds, left in ((50, 2), (70, 1)):
        clock.advance(seconds)
        for tracker in (keeping, dropping):
            tracker.started("busy")
        assert (len(keeping), len(dropping), "idle" in dropping) == (3, left, False)


def test_threads_lose_no_count(switching_threads):
    tracker = Tracker(policy(retries=10**6))
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda _: tracker.failed("a", ConnectionError()).attempts, range(4000))
    assert sorted(counts) == list(range(1, 4001))


REPORTS = [
    lambda tracker: tracker.started("a", 1),
    lambda tracker: tracker.failed("a", ConnectionError(), 1),
    lambda tracker: tracker.started("a", 2),
    lambda tracker: tracker.progress("a", 2),
]


@pytest.mark.parametrize("heard", [REPORTS, REPORTS[:2], REPORTS[1:2], REPORTS[3:]])
@pytest.mark.parametrize(
    "succeed",
    [
        lambda tracker: tracker.succeeded("a"),
        lambda tracker: tracker.succeeded("a", 2),
        lambda tracker: tracker.failed("a", FileExistsError(), 2),
    ],
)
def test_reports_that_come_again_after_a_success_leave_the_work_done(heard, succeed):
    tracker = Tracker(policy())
    for report in (*heard, succeed):
        report(tracker)
    assert {report(tracker).action for report in (succeed, *REPORTS, succeed, *REPORTS)} == {"done"}
    assert len(tracker) == 0


@pytest.mark.parametrize("number", [None, 3])
def test_a_key_that_succeeded_takes_new_work_which_old_reports_do_not_disturb(number):
    tracker = Tracker(policy())
    tracker.succeeded("a", 2)
    assert tracker.failed("a", ConnectionError(), number).delay == 1
    before = tracker.state("a")
    assert tracker.failed("a", ConnectionError(), 1).action == tracker.succeeded("a", 2).action == "none"
    assert tracker.state("a") == before


def test_attempt_numbers_are_free_again_after_forget_or_an_hour(clock):
    tracker = Tracker(policy())
    for key in "ab":
        tracker.succeeded(key, 1)
    tracker.forget("a")
    clock.advance("59m")
    assert [tracker.failed(key, ConnectionError(), 1).action for key in "ab"] == ["retry", "done"]
    clock.advance("1m")
    assert tracker.failed("b", ConnectionError(), 1).action == "retry"


def test_only_the_latest_successes_are_remembered(clock):
    tracker = Tracker(policy())
    for key in range(10_001):
        tracker.succeeded(key, 1)
    assert [tracker.failed(key, ConnectionError(), 1).action for key in (0, 1)] == ["retry", "done"]
