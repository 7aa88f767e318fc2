"""The rules of the step, one behaviour at a time."""

import math
import pickle
import random

import attrs
import pytest

from holdoff import (
    Aborted,
    Backoff,
    Classify,
    ConsecutiveLimit,
    Deadline,
    Decision,
    Exceeded,
    Failed,
    Failure,
    Policy,
    Progress,
    Rule,
    Schedule,
    Started,
    State,
    StateError,
    Succeeded,
    TokenBucket,
    TotalLimit,
    WindowLimit,
)

TABLE = Classify(
    transient="x:transient", throttled="x:throttled", system="x:system", success="x:ok", success_on_retry="x:dup"
)
STEADY = Backoff(1, max=100, jitter="none")


def make(*rules, **options):
    return Policy(TABLE, *rules, **{"endless": True, **options})


def fail(attempt=None, kind="transient", **details):
    return Failed(Failure(f"x:{kind}", **details), attempt)


def play(policy, *events, state=None, draw=0.0):
    """An event is either `(time, event)`, or happens at 0. Returns the last state and every decision."""
    state, decisions = state or State(), []
    for event in events:
        at, event = event if isinstance(event, tuple) else (0, event)
        state, decision = policy.step(state, event, at, lambda: draw)
        decisions.append(decision)
    return state, decisions


def last(policy, *events, **options):
    return play(policy, *events, **options)[1][-1]


def delays(policy, *events, **options):
    return [decision.delay for decision in play(policy, *events, **options)[1] if decision.action == "retry"]


@pytest.mark.parametrize("limit", [ConsecutiveLimit, TotalLimit, lambda retries: WindowLimit(retries, "1m")])
@pytest.mark.parametrize("retries", [0, 1, 3])
def test_failure_n_plus_one_gives_up(limit, retries):
    rule = limit(retries)
    _, decisions = play(make(rule), *[fail(message="why")] * (retries + 1))
    assert [decision.action for decision in decisions] == ["retry"] * retries + ["give_up"]
    count = retries + 1
    assert decisions[-1] == Decision(
        "give_up", Failure("x:transient", "why"), "transient", count, rule=rule.name, count=count, limit=retries
    )


@pytest.mark.parametrize("attempt", [4, 50, 10**18])
def test_the_attempts_before_a_first_event_count_too(attempt):
    decision = last(make(TotalLimit(3)), fail(attempt))
    assert (decision.rule, decision.count, decision.attempts) == ("total", attempt, attempt)
    assert last(make(TotalLimit(10**18), STEADY), fail(attempt)).delay == (8 if attempt == 4 else 100)


def test_they_leave_the_state_that_reporting_each_would_have():
    policy = make(STEADY, WindowLimit(9, 5), ConsecutiveLimit(9))
    assert play(policy, (10, fail(4)))[0] == play(policy, (3, fail(1)), (4, fail(2)), (6, fail(3)), (10, fail(4)))[0]


def test_a_retry_says_when():
    assert last(make(STEADY), (5, fail())) == Decision("retry", Failure("x:transient"), "transient", 1, 1, 6)


def test_done_counts_only_the_failed_attempts():
    assert last(make(), fail(), Succeeded()) == Decision("done", attempts=1)
    assert last(make(), fail(), fail(kind="ok")) == Decision("done", Failure("x:ok"), "success", 1)


def test_success_on_retry_is_fatal_at_first():
    assert last(make(), fail(kind="dup")) == Decision("give_up", Failure("x:dup"), "fatal", 1, rule="fatal")
    assert last(make(), fail(), fail(kind="dup")).action == "done"


def test_aborted_is_never_a_repeat_and_keeps_the_last_failure():
    decision = last(make(), Started(2), fail(2), Aborted(1))
    assert (decision.rule, decision.failure, decision.attempts) == ("aborted", Failure("x:transient"), 1)


def test_a_give_up_stands_whatever_the_policy_becomes():
    state, (decision,) = play(make(TotalLimit(0)), fail())
    assert make(TotalLimit(9)).step(state, Succeeded(), 1) == (state, decision)


def test_repeats_of_other_events_decide_nothing():
    state, _ = play(make(), fail(2))
    for event in (Started(2), Progress(1), Succeeded(2)):
        assert make().step(state, event, 9) == (state, Decision())


def test_an_unnumbered_failure_leaves_the_counted_attempt():
    state, _ = play(make(), Started(3), fail(3), fail(), fail())
    assert (state.counted, state.attempt, state.tallies) == (3, 4, {"transient": 3})


@pytest.mark.parametrize(
    ("ending", "attempt"),
    [(fail(2, "other"), 2), (fail(2, "ok"), 2), (Succeeded(2), 2), (fail(2, no_retry=True), 2), (Aborted(), 2)],
)
def test_a_final_state_knows_its_last_attempt(ending, attempt):
    assert play(make(), fail(1), ending)[0].attempt == attempt


@pytest.mark.parametrize("limit", [TotalLimit(0), Deadline(0)])
def test_a_launch_that_failed_may_still_exist(limit):
    assert play(make(limit), fail(1))[0].attempt == 1
    assert play(make(limit), fail(), state=State(counted=1))[0].attempt == 2


def test_started_notes_the_first_launch_of_the_latest_attempt():
    state, _ = play(make(), (1, Started(2)), (2, Started(2)), (3, Started(1)), (4, Started()), (5, fail(2)))
    assert (state.started, state.started_at, state.since) == (2, 1, 1)


@pytest.mark.parametrize(
    ("events", "ran_for"),
    [
        ([Started(2), (9, fail(2))], None),
        ([(1, Progress(2)), (9, fail(2))], 8),
        ([(1, Progress(2)), (5, Progress(2)), (9, fail(2))], 8),  # the first stamp wins
        ([(1, Progress()), (5, Progress(2)), (9, fail(2))], 8),  # a missing number matches any
        ([(1, Progress(2)), (5, Progress()), (9, fail())], 8),
        ([(1, Progress(2)), (9, fail(3))], None),
        ([(1, Progress(2)), (5, Progress(3)), (9, fail(3))], 4),
        ([(1, Progress(3)), (5, Progress(2)), (9, fail(3))], 8),  # a late report does not replace it
        ([(1, Progress(3)), (5, fail(2))], None),
        ([(1, Progress(3)), (5, fail(2)), (9, fail(3))], 8),
        ([(1, Progress(2)), (5, fail(2)), (9, fail())], None),  # used up
        ([(1, Progress(2)), (5, fail(3)), (9, fail())], None),
        ([(1, Progress(2)), (9, fail(2, ran_for=0))], 0),
        ([(9, fail(2, ran_for=3))], 3),
        ([(9, Progress(2)), (1, fail(2))], 0),  # the clock stepped back
    ],
)
def test_who_gets_the_credit_for_progress(events, ran_for):
    @attrs.frozen
    class Spy(Rule):
        def after_progress(self, memory, ran_for):
            return ("ran", ran_for)

        def vote(self, memory, turn):
            return (memory[1],) if memory and memory[0] == "ran" else (), None

    state, _ = play(make(Spy()), fail(1), *events)
    assert state.memory["spy"] == (() if ran_for is None else (ran_for,))


@pytest.mark.parametrize(("ran_for", "action"), [(9.9, "give_up"), (10, "retry")])
def test_min_progress(ran_for, action):
    assert last(make(ConsecutiveLimit(1, min_progress=10)), fail(), fail(ran_for=ran_for)).action == action


def test_progress_resets_a_rule_that_does_not_see_the_kind():
    policy = make(ConsecutiveLimit(1, exempt="system"))
    assert last(policy, fail(), fail(kind="system"), fail()).action == "give_up"
    assert last(policy, fail(), fail(kind="system", ran_for=0), fail()).action == "retry"


def test_progress_resets_neither_a_total_nor_a_window():
    for rule in (TotalLimit(1), WindowLimit(1, 60)):
        assert last(make(rule), fail(), fail(ran_for=1000)).action == "give_up"


def test_a_cap_added_later_applies_to_stored_history():
    state, _ = play(make(), fail(), fail(kind="system"), fail(kind="throttled"))
    assert last(make(TotalLimit(2, exempt="throttled")), fail(), state=state).count == 3
    assert last(make(TotalLimit(1, only="transient")), fail(), state=state).count == 2


def test_memory_follows_a_rules_name_and_type():
    state, _ = play(make(ConsecutiveLimit(9, name="Launch-errors")), fail(), fail())
    state, _ = play(make(), fail(), state=state)  # the rule is away for a while
    assert last(make(ConsecutiveLimit(2, name="launch_errors")), fail(), state=state).count == 3
    assert last(make(WindowLimit(2, 60, name="launch_errors")), fail(), state=state).action == "retry"


def test_memory_of_the_wrong_shape_is_damage():
    with pytest.raises(StateError, match=r"rule consecutive cannot use its stored state \(1,\)"):
        last(make(ConsecutiveLimit(3)), fail(), state=State(memory={"consecutive": (1,)}))


@pytest.mark.parametrize(("at", "action"), [(59.9, "give_up"), (60, "retry")])
def test_a_window_counts_failures_younger_than_per(at, action):
    assert last(make(WindowLimit(2, 60)), (0, fail()), (30, fail()), (at, fail())).action == action


def test_a_window_drains_after_the_clock_steps_back():
    assert last(make(WindowLimit(2, 60)), (9999, fail()), (0, fail()), (60, fail()), (61, fail())).action == "retry"


@pytest.mark.parametrize("first", [Started(), Progress(), fail()])
def test_a_deadline_runs_from_the_first_event_and_includes_the_wait(first):
    policy = make(Deadline(10), Schedule(2))
    assert last(policy, (100, first), (107.9, fail())).action == "retry"
    decision = last(policy, (100, first), (108, fail()))
    assert (decision.rule, decision.count, decision.limit, decision.delay) == ("deadline", 10, 10, None)


def test_a_deadline_judges_only_what_it_sees():
    assert last(make(Deadline(0, exempt="system")), fail(kind="system")).action == "retry"


def test_the_first_give_up_by_name_is_reported_and_deadlines_come_last():
    assert last(make(TotalLimit(0, name="c"), ConsecutiveLimit(0, name="B"), Deadline(0, name="a")), fail()).rule == "B"


def test_the_longest_delay_wins():
    assert delays(make(STEADY, Schedule([3, 1, 1, 9])), *[fail()] * 5) == [3, 2, 4, 9, 16]


def test_a_kind_that_no_delay_rule_sees_gets_the_default_backoff():
    policy = make(Backoff(7, jitter="none", only="system"))
    assert delays(policy, fail(), fail(kind="system"), fail(), draw=1) == [0.1, 7, 0.2]
    assert delays(make(), *[fail()] * 12, draw=1)[-1] == 30
    assert delays(make(Backoff(0)), *[fail()] * 1100) == [0] * 1100


def test_the_default_max_is_never_below_initial():
    assert (Backoff().max, Backoff(60).max) == (30, 60)
    assert delays(make(Backoff(5, max=2, jitter="none")), fail()) == [2]


@pytest.mark.parametrize(
    "rule",
    [Backoff(1, max=10, jitter="none"), Schedule([1, 2, 10, 4]), Backoff(1, jitter="none", reset_after=10)],
)
def test_waits_start_again_only_after_a_long_enough_run(rule):
    assert delays(make(rule), fail(), fail(ran_for=9.9), fail(ran_for=10), fail()) == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("jitter", "shortest", "longest"),
    [("none", 8, 8), ("equal", 4, 8), ("full", 0, 8), ("grpc", 6.4, 9.6), ("decorrelated", 1, 8)],
)
def test_jitter_still_spreads_at_the_cap(jitter, shortest, longest):
    policy = make(Backoff(1, max=8, jitter=jitter))
    assert delays(policy, *[fail()] * 9, draw=0)[-1] == pytest.approx(shortest)
    assert delays(policy, *[fail()] * 9, draw=1)[-1] == pytest.approx(longest)


def test_decorrelated_jitter_grows_from_the_last_wait_until_a_reset():
    policy = make(Backoff(1, max=100, jitter="decorrelated"))
    assert delays(policy, fail(), fail(), fail(), fail(ran_for=100), draw=0.5) == [2, 3.5, 5.75, 2]
    assert delays(make(Schedule([0, 4], jitter="decorrelated")), fail(), fail(), draw=0.5) == [0, 2]


def test_randomness_is_passed_in():
    draws = [make().step(State(), fail(), 0, source)[1].delay for source in (random.Random(1), random.Random(1), None)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("jitter", "hint", "delay"),
    [
        ("none", 50, 50),
        ("grpc", 50, 50),
        ("equal", 50, 55),
        ("full", 50, 55),
        ("decorrelated", 50, 55),
        ("equal", 0.5, 1),
    ],
)
def test_a_hint_raises_the_delay(jitter, hint, delay):
    assert last(make(Backoff(1, jitter=jitter)), fail(retry_after=hint), draw=1).delay == pytest.approx(delay)


def test_the_first_hint_in_the_chain_counts():
    chain = Failure("y:a", cause=Failure("y:b", retry_after=7, cause=Failure("y:c", no_retry=True)))
    assert last(make(STEADY), fail(cause=chain)).delay == 7
    decision = last(make(STEADY), fail(cause=Failure("y:b", no_retry=True, cause=chain)))
    assert (decision.rule, decision.kind, decision.attempts) == ("server", "transient", 1)


def test_a_hint_deep_in_a_chain_counts_although_that_link_is_not_stored():
    chain = None
    for depth in range(20):
        chain = Failure("y:a", cause=chain, retry_after=7 if depth == 10 else None)
    assert last(make(STEADY), fail(cause=chain)).delay == 7


def test_long_hints():
    assert last(make(STEADY), fail(retry_after=9999)).delay == 3600
    assert last(make(STEADY, max_hint=None), fail(retry_after=9999)).delay == 9999
    strict = make(STEADY, max_hint=60, long_hint="give_up")
    assert last(strict, fail(retry_after=60)).delay == 60
    decision = last(strict, fail(retry_after=61))
    assert (decision.rule, decision.count, decision.limit, decision.kind) == ("server", 61, 60, "transient")


def test_a_rule_written_elsewhere():
    @attrs.frozen
    class SameError(Rule):
        times: int

        def vote(self, memory, turn):
            count = memory[1] + 1 if memory and memory[0] == turn.failure.message else 1
            return (turn.failure.message, count), Exceeded(count, self.times) if count > self.times else None

    state, decisions = play(make(SameError(1)), fail(message="a"), fail(message="b"), fail(message="b"))
    assert [decision.rule for decision in decisions] == [None, None, "sameerror"]
    assert State.from_json(state.to_json()) == state


def test_no_policy_is_endless_by_accident():
    with pytest.raises(ValueError, match=r'kind throttled could .*total = 20.*endless = \["system", "throttled"\]'):
        Policy(TABLE, ConsecutiveLimit(1), WindowLimit(1, 1), TotalLimit(1, only="transient"), endless="system")
    with pytest.raises(ValueError, match="kind transient could"):
        Policy(Classify(system="x:a"), TotalLimit(1, only="system"))
    with pytest.raises(ValueError, match="kind user could"):
        Policy(Classify(user=lambda error: True), TotalLimit(1, only="transient"))
    assert Policy(TABLE, Deadline(1, exempt="system"), endless=["System"]).endless == {"system"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TotalLimit(-1), "retries: -1 is negative"),
        (lambda: TotalLimit(1.5), "retries: 1.5 is not a whole number"),
        (lambda: TotalLimit(True), "retries: True is not a number"),
        (lambda: Backoff(math.nan), "initial: nan is not a number"),
        (lambda: Backoff(max=math.inf), "max: inf is too large"),
        (lambda: Backoff(factor=0.5), "factor: 0.5 would shorten"),
        (lambda: Backoff(jitter="eqal"), "jitter: unknown value 'eqal'; did you mean 'equal'"),
        (lambda: Schedule([]), "delays: needs at least one"),
        (lambda: WindowLimit(1, 0), "per: must be longer than 0"),
        (lambda: Deadline("soon"), "after: 'soon' is not a duration"),
        (lambda: TotalLimit(1, name="a b"), "name: 'a b' is not a name"),
        (lambda: make(TotalLimit(1), TotalLimit(2)), "rules.total: two rules have this name"),
        (lambda: make(TotalLimit(1, name="Fatal")), "rules.Fatal: that name is reserved"),
        (lambda: make(TotalLimit(1, only="sytem")), "rules.total.only: unknown kind 'sytem'; did you mean 'system'"),
        (lambda: make(TotalLimit(1, exempt="fatal")), "rules.total.exempt: fatal is never retried"),
        (lambda: make(endless="nope"), "endless: unknown kind 'nope'; choose from preempted, system"),
        (lambda: make(attempt_timeout=0), "attempt_timeout: must be longer than 0"),
        (lambda: make(long_hint="wait"), "long_hint: unknown value"),
        (lambda: make(name="a\nb"), "name: .* is not printable"),
        (lambda: make(TokenBucket(1), TokenBucket(2)), "one limiter, not two"),
        (lambda: Policy(TotalLimit(1)), "exactly one Classify .* not 0"),
        (lambda: make(TABLE), "exactly one Classify .* not 2"),
        (lambda: Failure(""), "code: '' is not a code"),
        (lambda: Failure("a:b", 3), "must be text"),
        (lambda: Failure("a:b", cause=OSError()), "cause: .* is not a Failure"),
        (lambda: Failure("a:b", retry_after=math.nan), "retry_after: nan is not a number"),
        (lambda: Failure("a:b", ran_for=-1), "ran_for: -1 is negative"),
        (lambda: Started(0), "attempt: must be at least 1"),
        (lambda: make().step(State(), Started(), math.nan), "now: nan is not a time"),
    ],
)
def test_bad_values_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_things_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="3 is not a Classify, a rule or a gate"):
        make(3)
    with pytest.raises(TypeError, match="'failed' is not Started"):
        make().step(State(), "failed", 0)


def test_a_policy_is_a_value():
    policy = make(TotalLimit(1), STEADY)
    assert policy == make(STEADY, TotalLimit(1)) == pickle.loads(pickle.dumps(policy)) != make(STEADY)
    assert hash(policy) == hash(make(STEADY, TotalLimit(1)))


def test_decisions_read_as_sentences():
    cause = Failure("signal:KILL", "by\nsomeone", where="host-1")
    _, decisions = play(make(TotalLimit(1), STEADY), Started(), fail(cause=cause), fail())
    assert list(map(str, decisions)) == [
        "nothing to do",
        r"retry in 1s after failure 1 (transient): x:transient, caused by signal:KILL in host-1 (by\nsomeone)",
        "gave up by rule total (reached 2, limit 1) after 2 failed attempts: x:transient",
    ]
    late = last(make(Deadline("1m"), STEADY), Started(), (89, fail()))
    assert str(late) == "gave up by rule deadline (reached 1m30s, limit 1m) after 1 failed attempt: x:transient"
    assert str(last(make(), Aborted())) == "gave up by rule aborted after 0 failed attempts"
    assert str(last(make(), Succeeded())) == "done"
