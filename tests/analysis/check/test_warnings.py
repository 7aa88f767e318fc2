"""Each warning, beside the nearest policy that must not get it."""

import pytest

import holdoff
from holdoff import Backoff, Classify, ConsecutiveLimit, Deadline, Policy, Schedule, TotalLimit, WindowLimit

TABLE = Classify(transient="UNAVAILABLE", user="exit:*")
DOUBLING = Backoff(1, 60, jitter="none")


def warned(*rules, table=TABLE, **options):
    report = holdoff.check(Policy(table, *rules, endless=True, **options))
    return [f"{note.code} {note.subject}" for note in report.warnings]


@pytest.mark.parametrize(
    ("others", "idle", "useful"),
    [
        ([DOUBLING], WindowLimit(3, 7), WindowLimit(3, 7.5)),
        ([Backoff(1, 60, jitter="none", reset_after=0)], WindowLimit(3, 3), WindowLimit(3, 7)),
        ([Schedule(2, only="user"), Backoff(3, jitter="none", only="transient")], WindowLimit(2, 4), WindowLimit(2, 5)),
        ([WindowLimit(2, 60, name="tight")], WindowLimit(3, 60), WindowLimit(3, 61)),
        ([TotalLimit(3)], ConsecutiveLimit(4), ConsecutiveLimit(3)),
        ([ConsecutiveLimit(2, name="tight")], ConsecutiveLimit(3), ConsecutiveLimit(3, min_progress=1)),
        ([Deadline(10), DOUBLING], TotalLimit(4), TotalLimit(3)),
        ([TotalLimit(2, only="user", name="a"), TotalLimit(3, exempt="user", name="b")], TotalLimit(6), TotalLimit(5)),
        ([Deadline(10, only="user", name="soon")], Deadline(20, only="user"), Deadline(20)),
        ([], TotalLimit(3, only="preempted"), TotalLimit(3, only="user")),
    ],
)
def test_a_rule_that_can_never_fire(others, idle, useful):
    assert f"idle_rule {idle.name}" in warned(*others, idle)
    assert f"idle_rule {useful.name}" not in warned(*others, useful)


def test_the_warning_of_a_window_gives_the_arithmetic():
    (note,) = holdoff.check(Policy(TABLE, DOUBLING, WindowLimit(5, 10), TotalLimit(20))).warnings
    assert note.text == "`window` can never fire: the waits spread 6 failures over at least 31s, and the window is 10s."


@pytest.mark.parametrize(
    ("pattern", "rivals"),
    [
        ("timeout:*", ["timeout:attempt", "timeout:progress"]),
        ("http:5xx", [f"http:{status}" for status in range(500, 600)]),
        ("stream:* ~ reset", ["stream:ended ~ reset"]),
        ("python:KeyboardInterrupt", []),
        ("python:asyncio.CancelledError", []),
    ],
)
def test_a_pattern_that_can_never_match(pattern, rivals):
    assert warned(table=Classify(system=pattern, fatal=rivals)) == [f"dead_pattern {pattern}"]
    if rivals:
        assert warned(table=Classify(system=pattern, fatal=rivals[1:])) == []


def test_patterns_that_overlap_can_all_match():
    class Local(Exception):
        pass

    table = Classify(
        fatal=[KeyboardInterrupt, "python:TimeoutError", "grpc:* ~ large", "python:Exception", "* ~ gone"],
        user=[Local, TimeoutError, "INTERNAL ~ too large", "INTERNAL", "python:*", "*"],
        success="ALREADY_EXISTS",
    )
    assert warned(table=table) == []


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (Backoff(0, only="user"), "`backoff` can wait 0s"),
        (Schedule([1, 0], only="user"), "`schedule` can wait 0s"),
        (Backoff(jitter="full", only="user"), "the full jitter of `backoff` can draw 0"),
        (Backoff(restart_on_hint=True, only="user"), "a hint of 0 replaces the wait of `backoff`"),
    ],
)
def test_a_kind_that_can_retry_with_no_delay(rule, reason):
    (note,) = holdoff.check(Policy(TABLE, rule, TotalLimit(3))).warnings
    assert (note.code, note.text) == ("no_delay", f"A failure of kind user can be retried with no delay: {reason}.")
    assert warned(rule, Schedule(1, name="floor")) == []


def test_time_outs_are_warned_of_but_not_counted_on():
    rule = ConsecutiveLimit(3, min_progress=10)
    assert warned(rule, attempt_timeout=5) == ["timeout consecutive"]
    assert warned(rule, attempt_timeout=10) == []
    assert warned(attempt_timeout=5, progress_timeout=6) == ["timeout progress_timeout"]
    assert holdoff.check(Policy(TABLE, rule, attempt_timeout=5, endless=True)).bounded is False


@pytest.mark.parametrize(
    ("fatal", "options", "stops"),
    [
        ("gave_up:*", {}, True),
        ("gave_up:inner", {}, True),
        ("gave_up:another", {}, False),
        ("gave_up:* ~ total", {}, False),
        ("*", {}, False),  # the link is passed over, and its cause is retried
        ("gave_up:*", {"attempt_timeout": 5}, False),
    ],
)
def test_layers_multiply_unless_the_outer_one_stops(fatal, options, stops):
    outer = Policy(Classify(transient="UNAVAILABLE", fatal=fatal), TotalLimit(3), name="outer", **options)
    report = holdoff.check(outer, Policy(TABLE, TotalLimit(4), name="inner"))
    assert (report.name, report.max_attempts) == ("outer,inner", 20)
    assert "4 x 5 = 20 calls" in report.warnings[0].text
    assert ("cut that to 5 calls" in report.warnings[0].text) == stops


def test_a_layer_with_one_attempt_multiplies_nothing():
    assert holdoff.check(Policy(TABLE, TotalLimit(0)), Policy(TABLE, TotalLimit(4))).warnings == ()


@pytest.mark.parametrize(
    ("settings", "is_warned"), [({"weighted": True}, True), ({"weighted": True, "burst": 500}, False), ({}, False)]
)
def test_a_weighted_limiter_that_no_real_cost_can_pass(settings, is_warned):
    assert ("small_burst limiter" in warned(TotalLimit(3), holdoff.TokenBucket("30000/min", **settings))) == is_warned
