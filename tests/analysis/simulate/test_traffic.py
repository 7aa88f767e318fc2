"""Steady traffic, and the server that it meets. Each figure is one that can be worked out by hand."""

import json
import math

import pytest

import holdoff
from holdoff import Traffic
from holdoff.cli import main

RULES = holdoff.Classify(throttled="http:429"), holdoff.TotalLimit(10**6), holdoff.Backoff(0)


def run(*parts, timeout=None, seed=0, **settings):
    policy = holdoff.Policy(*RULES, *parts, attempt_timeout=timeout, budget=False)
    (result,) = holdoff.simulate(policy, workload=Traffic(**settings), seed=seed).results.values()
    return result


def test_each_worker_makes_one_call_after_another():
    result = run(workers=3, processes=2, latency="100ms", until=5)
    assert result.load == (60,) * 5
    assert (result.server.used, result.server.failed, result.server.fairness) == (None, 0, 1)


def test_a_quota_in_windows_serves_that_many_in_each_stage():
    result = run(quota="20/s,10/s", window="1s", workers=4, until=6)
    assert result.succeeded_load == (20, 20, 20, 10, 10, 10)
    assert result.server.used == 1
    assert result.server.failed == pytest.approx(1 - 90 / 480, abs=0.01)


def test_a_bucket_starts_with_a_second_saved_up():
    first, *rest = run(quota=20, workers=4, until=4).succeeded_load
    assert (first, rest) == (pytest.approx(40, abs=1), pytest.approx([20] * 3, abs=1))


def test_calls_queue_for_slots():
    result = run(slots="2,4", workers=8, latency="100ms", until=10)
    assert result.succeeded_load[1:4] == (20,) * 3
    assert result.succeeded_load[6:9] == (40,) * 3
    assert result.server.latency == pytest.approx(0.2)
    assert result.server.used == pytest.approx(1, abs=0.02)


def test_work_for_a_caller_who_has_timed_out_is_wasted():
    assert run(slots=1, workers=30, latency="100ms", timeout=1, until=30).server.used < 0.05


def test_a_slow_tail_shows_only_in_the_high_percentiles():
    result = run(slow="1.5%", latency="10ms", workers=4, until=30)
    assert result.p50 == pytest.approx(0.01)
    assert 0.2 < result.p99 < 0.8 < result.server.p999 < 1


def test_lengths_are_lognormal():
    result = run(variation=0.5, latency="100ms", workers=20, until=30)
    assert (result.p50, result.p99) == pytest.approx((0.1, 0.1 * math.exp(0.5 * 2.326)), rel=0.08)


def test_stray_throttling_and_other_clients_take_their_share():
    assert run(stray="10%", workers=10, until=10).server.failed == pytest.approx(0.1, abs=0.02)
    assert run(slots=2, others=20, workers=5, until=60).server.used == pytest.approx(0.5, abs=0.08)


def test_an_open_breaker_does_not_stop_the_clock():
    result = run(holdoff.CircuitBreaker(min_calls=2, exempt=[]), stray=1, workers=2, until=2)
    assert result.gave_up == pytest.approx(80, abs=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--quota 5", "--quota: needs --traffic"),
        ("--traffic --clients 5", "--clients: belongs to an outage, not to --traffic"),
        ("--traffic --window 1s", "--window: has no effect without a quota"),
        ("--traffic --others 5", "--others: has no effect without a quota or slots"),
        ("--traffic --slow-by 5", "--slow-by: has no effect"),
        ("--traffic --slow 1% --slow-by 9,2", "is not a factor"),
        ("--traffic --slots 4,0", "--slots: "),
        ("--traffic --quota 5,fast", "--quota: "),
    ],
)
def test_a_bad_option_is_named(options, message, capsys):
    assert main(["simulate", "http", *options.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_command_chooses_a_throttle_that_the_policy_retries(capsys):
    assert main(["simulate", "http", "grpc", "--traffic", "--quota", "20/s", "--until", "2s", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["errors"]["error"] for result in results.values()] == ["http:429", "grpc:RESOURCE_EXHAUSTED"]
