"""The core's edges: each test fails for a seeded fault that the step's other tests let through."""

import asyncio
import inspect
import json
import weakref

import attrs
import pytest

from holdoff import (
    Backoff,
    Classify,
    Deadline,
    Decision,
    Failed,
    Failure,
    Policy,
    Rule,
    Schedule,
    State,
    StateError,
    TokenBucket,
    Tracker,
    attempts,
    read,
    retry,
    why,
)
from holdoff.core import failure
from holdoff.core.decision import GIVE_UP, RETRY
from tests.support import Flaky, error, policy

ANYTHING = Classify(transient="*")


def fail(policy, failure, state=None, now=0):
    return policy.step(state or State(), Failed(failure), now, lambda: 0.0)


def stored(failure):
    return fail(policy(ANYTHING), failure)[1].failure


# Waits, deadlines and calls


@pytest.mark.parametrize("rule", [Schedule([5, 9]), Backoff(5, factor=1.8, jitter="none")])
def test_a_short_hint_neither_shortens_a_wait_nor_restarts_the_series(rule):
    hinted, waiting = Failure("x:y", retry_after=1), Policy(ANYTHING, rule, endless=True)
    state, first = fail(waiting, hinted)
    assert (first.delay, fail(waiting, hinted, state)[1].delay) == (5, 9)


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


def test_a_wait_too_large_for_a_float_is_the_longest_wait():
    _, decision = fail(policy(ANYTHING), Failure("x:y"), State(memory={"backoff": 5000}))
    assert decision.delay == 1000


def test_an_earlier_give_up_on_the_same_exception_is_not_an_inner_policys(clock):
    work = Flaky(ConnectionError())
    for _ in range(2):
        with pytest.raises(ConnectionError):
            retry(policy(Classify(transient=ConnectionError, fatal="gave_up:*")))(work)()
    assert work.calls == 8


def test_a_retry_takes_a_token_under_a_policy_with_no_time_out_or_deadline(clock):
    work = Flaky(ConnectionError, ConnectionError, "done")
    assert (retry(policy(TokenBucket("1/5s"), wait=0))(work)(), clock.now()) == ("done", 10)


def test_a_rule_is_told_the_last_wait_which_is_0_at_first():
    @attrs.frozen
    class OneMore(Rule):
        paces = True

        def vote(self, memory, turn):
            return None, turn.last_delay + 1

    growing = Policy(ANYTHING, OneMore(), endless=True)
    state, first = fail(growing, Failure("x:y"))
    assert (first.delay, fail(growing, Failure("x:y"), state)[1].delay) == (1, 2)


# Classification


@pytest.mark.parametrize(("number", "is_status"), [(99, False), (100, True), (599, True), (600, False)])
def test_a_bare_number_gets_a_hint_only_if_it_could_be_an_http_status(number, is_status):
    with pytest.raises(ValueError, match="is not a pattern") as refusal:
        Classify(transient=number)
    assert (f"did you mean 'http:{number}'?" in str(refusal.value)) == is_status


def test_a_code_that_was_seen_alone_still_yields_to_a_fatal_cause():
    table = Classify(transient="python:OSError", fatal="x:fatal")
    alone, caused = Failure("python:OSError"), Failure("python:OSError", cause=Failure("x:fatal"))
    assert [table.kind(each) for each in (alone, caused, alone)] == ["transient", "fatal", "transient"]


def test_a_match_on_a_wrapper_stands_unless_a_pattern_names_a_leaf_of_its_group():
    table, wrapper = Classify(transient=ConnectionError, fatal=KeyError, success=FileExistsError), ConnectionError()
    for leaf, kind in ((ValueError(), "transient"), (KeyError(), "fatal"), (FileExistsError(), "fatal")):
        wrapper.__cause__ = ExceptionGroup("tries", [ValueError(), leaf])
        assert table.kind(read(wrapper)) == kind


@pytest.mark.parametrize(
    ("blamed", "excused"),
    [
        ("zealous", "user"),
        ("user", "system"),
        ("system", "transient"),
        ("transient", "throttled"),
        ("throttled", "preempted"),
    ],
)
def test_a_mixed_group_takes_the_kind_that_is_most_to_blame(blamed, excused):
    built_in = {kind: f"x:{kind}" for kind in ("user", "system", "transient", "throttled", "preempted")}
    table = Classify(**built_in, custom={"zealous": "x:zealous"})
    for kinds in ((blamed, excused), (excused, blamed)):
        assert table.kind(read(ExceptionGroup("both", [error(f"x:{kind}") for kind in kinds]))) == blamed


# What is stored


def test_a_failure_is_stored_whole_up_to_the_last_byte():
    room = failure.STORED_BYTES - len(json.dumps({"code": "x:y", "message": ""}))
    assert stored(Failure("x:y", "m" * room)).message == "m" * room
    assert stored(Failure("x:y", "m" * (room + 1))).message == "m" * 972 + "..."


@pytest.mark.parametrize("field", ["code", "message", "where"])
@pytest.mark.parametrize("text", ["m" * 5000, "\U0001f4a5" * 110], ids=["long", "wide"])
def test_a_lone_failure_is_cut_whichever_field_is_large(field, text):
    kept = stored(attrs.evolve(Failure("x:y"), **{field: text}))
    assert len(json.dumps(failure.to_dict(kept))) <= 1300
    assert getattr(kept, field).endswith("...")


def test_a_state_does_not_keep_alive_an_exception_that_a_predicate_saw():
    class Refused(Exception):
        pass

    tracker, refused = Tracker(policy(Classify(transient=lambda error: True))), Refused()
    assert tracker.failed("key", refused).action == "retry"
    alive = weakref.ref(refused)
    del refused
    assert alive() is None


def test_a_time_that_could_not_be_read_back_is_not_written():
    with pytest.raises(ValueError, match="not JSON compliant"):
        State(since=float("inf")).to_json()


def test_a_record_may_hold_100_causes_and_no_more():
    chain = {"code": "x:y"}
    for _ in range(100):
        chain = {"code": "x:y", "cause": chain}
    assert len(list(failure.from_dict(chain).chain())) == 101
    with pytest.raises(ValueError, match="more than 100 nested causes"):
        failure.from_dict({"code": "x:y", "cause": chain})


@pytest.mark.parametrize("count", ["3", True, None, [3]])
def test_a_give_up_whose_count_is_no_number_is_damage(count):
    record = json.loads(fail(policy(ANYTHING, retries=0), Failure("x:y"))[0].to_json())
    record["decision"]["count"] = count
    with pytest.raises(StateError, match="count: expected a number"):
        State.from_json(json.dumps(record))


# Values


@pytest.mark.parametrize(
    ("cls", "names"),
    [(Failure, ["code", "message"]), (Backoff, ["initial", "max", "factor", "jitter", "reset_after"])],
)
def test_all_other_arguments_need_their_keyword(cls, names):
    parameters = inspect.signature(cls).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY] == names


def test_a_factor_of_1_keeps_the_wait_the_same():
    steady = Policy(ANYTHING, Backoff(5, factor=1, jitter="none"), endless=True)
    state, first = fail(steady, Failure("x:y"))
    assert (first.delay, fail(steady, Failure("x:y"), state)[1].delay) == (5, 5)


def test_states_and_policies_can_be_members_of_a_set():
    def both():
        made = policy(ANYTHING)
        return {made, fail(made, Failure("x:y"))[0]}

    assert both() == both()
    assert len(both()) == 2


def test_a_gate_is_equal_only_to_itself():
    assert len({TokenBucket(1), TokenBucket(1)}) == 2


@pytest.mark.parametrize(
    ("decision", "text"),
    [
        (Decision(RETRY, None, "user", 1, 0.0, 5.0), "retry in 0s after failure 1 (user)"),
        (Decision(GIVE_UP, attempts=1, rule="mine", count=3), "gave up by rule mine after 1 failed attempt"),
        (Decision(GIVE_UP, attempts=2, rule="mine", limit=3), "gave up by rule mine after 2 failed attempts"),
    ],
)
def test_a_decision_says_only_what_it_knows(decision, text):
    assert str(decision) == text
