"""What an attempt tells a breaker and a budget. One that made progress is a success however it ends."""

import attrs
import pytest

from holdoff import CircuitBreaker, GrpcBudget
from tests.drivers.reconciler.rig import Rig
from tests.support import policy

KEYS = ["a", "b", "c"]


def seen_running(rig, key):
    rig.launcher.progress(key)
    rig.reconcile(key)


def ran_between_two_looks(rig, key):
    rig.launcher.progress(key)


def ran_and_left_no_finishing_time(rig, key):
    async def observe(key, attempt, works=rig.launcher.observe):
        seen = await works(key, attempt)
        return seen and attrs.evolve(seen, finished_at=None)

    rig.launcher.progress(key)
    rig.launcher.observe = observe


each_sign_of_progress = pytest.mark.parametrize(
    "progress", [seen_running, ran_between_two_looks, ran_and_left_no_finishing_time]
)


def fail_each(rig, after=lambda rig, key: None):
    for key in rig.keys:
        rig.reconcile(key)
        after(rig, key)
        assert rig.fail(key).decision.action == "retry"


@each_sign_of_progress
def test_failures_after_progress_leave_the_breaker_closed(clock, progress):
    breaker = CircuitBreaker(min_calls=3)
    fail_each(Rig(clock, policy(breaker), KEYS), after=progress)
    assert breaker.state == "closed"


@each_sign_of_progress
def test_failures_after_progress_cost_no_budget(clock, progress):
    budget = GrpcBudget(10)
    fail_each(Rig(clock, policy(budget), KEYS), after=progress)
    assert budget.tokens == 10


@each_sign_of_progress
def test_a_probe_that_fails_after_progress_closes_the_breaker(clock, progress):
    breaker = CircuitBreaker(min_calls=1, open_for=10, probes=1)
    rig = Rig(clock, policy(breaker))
    fail_each(rig)
    clock.advance(10)
    assert breaker.state == "half_open"
    fail_each(rig, after=progress)
    assert breaker.state == "closed"


def test_a_time_out_after_progress_leaves_the_breaker_closed(clock):
    breaker = CircuitBreaker(min_calls=1)
    rig = Rig(clock, policy(breaker, attempt_timeout=5))
    rig.reconcile()
    seen_running(rig, "job")
    assert (rig.reconcile(after=5).decision.failure.code, breaker.state) == ("timeout:attempt", "closed")


def test_an_attempts_progress_does_not_excuse_the_next_one(clock):
    budget = GrpcBudget(10)
    rig = Rig(clock, policy(budget))
    fail_each(rig, after=seen_running)
    clock.advance(1)
    fail_each(rig)
    assert budget.tokens == 9
