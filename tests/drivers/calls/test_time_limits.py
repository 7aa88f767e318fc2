"""What deadlines and time-outs do to the attempts of a call."""

import asyncio

import pytest

from holdoff import (
    Classify,
    Deadline,
    Policy,
    Schedule,
    TokenBucket,
    attempts,
    retry,
    why,
)
from tests.support import Flaky, error, policy

ANYTHING = Classify(transient="*")


@pytest.mark.parametrize(("attempt_timeout", "timeouts"), [(None, [10, 5, 0.5]), (6, [6, 5, 0.5])])
def test_an_attempt_is_offered_no_more_than_the_nearest_deadline_leaves(clock, attempt_timeout, timeouts):
    rules = Deadline(99, name="far"), Deadline(10, name="near"), Schedule([5, 4.5])
    offered = []
    for attempt in attempts(Policy(ANYTHING, *rules, attempt_timeout=attempt_timeout)):
        with attempt:
            offered.append(attempt.timeout)
            if attempt.number < 3:
                raise ConnectionError
    assert offered == timeouts


def test_a_deadline_for_one_kind_limits_only_the_attempts_that_follow_that_kind(clock):
    table, offered = Classify(user="x:user", transient="x:transient"), []
    for attempt in attempts(policy(table, Deadline(10, only="user"), wait=0)):
        with attempt:
            offered.append(attempt.timeout)
            if attempt.number < 3:
                raise error("x:user" if attempt.number == 1 else "x:transient")
    assert offered == [None, 10, None]


@pytest.mark.parametrize("option", ["attempt_timeout", "progress_timeout"])
def test_a_retry_is_timed_out_under_a_policy_with_no_gate_or_deadline(clock, option):
    with pytest.raises(TimeoutError):
        clock.run(retry(policy(retries=2, wait=0, **{option: 5}))(asyncio.sleep)(60))
    assert clock.now() == 15


def test_a_retry_that_wakes_after_its_deadline_does_not_start(clock):
    work = Flaky(ConnectionError)
    with pytest.raises(ConnectionError) as raised:
        retry(policy(Deadline(10)), on_retry=lambda *_: clock.advance(60))(work)()
    assert (work.calls, why(raised.value).rule) == (1, "deadline")


def test_an_earlier_give_up_on_the_same_exception_is_not_an_inner_policys(clock):
    work = Flaky(ConnectionError())
    for _ in range(2):
        with pytest.raises(ConnectionError):
            retry(policy(Classify(transient=ConnectionError, fatal="gave_up:*")))(work)()
    assert work.calls == 8


def test_a_retry_takes_a_token_under_a_policy_with_no_time_out_or_deadline(clock):
    work = Flaky(ConnectionError, ConnectionError, "done")
    assert (retry(policy(TokenBucket("1/5s"), wait=0))(work)(), clock.now()) == ("done", 10)
