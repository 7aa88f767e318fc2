"""The figures of client-go, Kubernetes and gRPC, reproduced."""

import json
from collections import Counter

import pytest

import holdoff
from holdoff import Backoff, Classify, Failed, Failure, Policy, Schedule, State, TokenBucket, TotalLimit
from tests.support import Flaky, error

FAILURE = Failure("grpc:UNAVAILABLE")


@pytest.fixture
def vectors(shared):
    return lambda name: json.loads((shared / "vectors" / f"{name}.json").read_text())


def endless(*rules):
    return Policy(Classify(transient="*"), *rules, endless=True)


def waits(policy, failures, draw=0.5):
    state, found = State(), []
    for failure in [FAILURE] * failures if isinstance(failures, int) else failures:
        state, decision = policy.step(state, Failed(failure), 0, lambda: draw)
        found.append(decision.delay)
    return found


def rules_like(limiter):
    match limiter["kind"]:
        case "exponential":
            return [Backoff(limiter["base_ms"] / 1000, limiter["max_ms"] / 1000, limiter["factor"], "none")]
        case "fast_slow":
            return [Schedule([limiter["fast_ms"] / 1000] * limiter["fast_attempts"] + [limiter["slow_ms"] / 1000])]
    return [rule for part in limiter["parts"] for rule in rules_like(part)]


def test_client_go_rate_limiters(vectors):
    cases = vectors("client_go_workqueue")["cases"]
    assert len(cases) == 5
    for case in cases:
        tracker = holdoff.Tracker(endless(*rules_like(case["limiter"])))
        for step in case["steps"]:
            match step["op"]:
                case "when":
                    assert tracker.failed(step["key"], FAILURE).delay * 1000 == pytest.approx(step["delay_ms"])
                case "when_unchecked":
                    for _ in range(step["times"]):
                        tracker.failed(step["key"], FAILURE)
                case "num_requeues":
                    assert tracker.state(step["key"]).decision.attempts == step["count"]
                case _:
                    tracker.forget(step["key"])


def test_client_go_default_controller(vectors):
    default = vectors("client_go_workqueue")["default_controller"]
    (exponential, limit), derived = default["max_of"], default["derived"]
    policy = endless(*rules_like(exponential))
    assert [wait * 1000 for wait in waits(policy, 20)] == pytest.approx(derived["one_key_delays_ms"])
    bucket = TokenBucket(limit["rate_per_s"], limit["burst"])
    nth = [max(bucket.reserve(now=0), *waits(policy, 1)) * 1000 for _ in range(200)]
    for n, expected in derived["nth_distinct_key_failing_at_t0_delay_ms"].items():
        assert nth[int(n) - 1] == pytest.approx(expected)


def test_client_go_max_wait_and_flow_control(vectors):
    data = vectors("client_go_workqueue")
    capped, flow = data["max_wait"], data["flowcontrol_backoff"]
    first, second = capped["inner_ms"]
    assert waits(endless(Backoff(first, capped["cap_ms"], second / first, "none")), 2) == capped["result_ms"]
    assert waits(endless(Backoff(flow["initial_s"], flow["max_s"], jitter="none")), 9) == flow["delays_s"]
    for example in flow["reset_examples"]:
        policy = endless(Backoff(1, example["max_s"], jitter="none", reset_after=2 * example["max_s"]))
        after_quiet = waits(policy, [FAILURE, Failure("x:y", ran_for=example["quiet_s"])])[1]
        assert (after_quiet == 1) == example["reset"]


def test_kubernetes_backoff(vectors):
    data = vectors("kubernetes_backoff")
    series = [v for group in ("crash_loop", "job") for v in data[group].values() if "derived_delays_s" in str(v)]
    assert len(series) == 6
    for case in series:
        policy = endless(Backoff(case["initial_s"], case["max_s"], case["factor"], "none"))
        assert waits(policy, 8) == case["derived_delays_s"]
    shipped = holdoff.load().policy("kubernetes-pod")
    kubelet = data["crash_loop"]["default"]["derived_delays_s"]
    assert waits(shipped, [Failure("exit:1")] * 7, draw=1) == [*kubelet[: data["job"]["default_backoffLimit"]], None]


def test_grpc_backoff(vectors):
    for case in vectors("grpc_a6")["derived_backoff"]:
        policy = endless(Backoff(case["initial_s"], case["max_s"], case["multiplier"], "grpc"))
        for draw, column in ((0, "min_s"), (0.5, "base_s"), (1, "max_s")):
            expected = [retry[column] for retry in case["retries"]]
            assert waits(policy, len(expected), draw) == pytest.approx(expected)


def test_grpc_pushback_sequence(vectors):
    case = vectors("grpc_a6")["derived_pushback_sequence"]
    backoff = Backoff(case["initial_s"], case["max_s"], case["multiplier"], "grpc", restart_on_hint=True)
    failures = [Failure("x:y", retry_after=ms and ms / 1000) for ms in case["pushback_ms_per_failure"]]
    found = waits(endless(backoff, TotalLimit(case["maxAttempts"] - 1)), failures)
    assert [round(wait, 9) if wait else "stop" for wait in found] == case["base_delay_s"]


def test_grpc_throttling(vectors, clock):
    checked = Counter()
    for case in vectors("grpc_a6")["derived_throttling"]:
        budget = holdoff.GrpcBudget(case["maxTokens"], case["tokenRatio"])
        policy = Policy(Classify(transient=case["retryable"]), TotalLimit(case["maxAttempts"] - 1), budget)
        for step in case["steps"]:
            code = step["every_attempt_returns"]
            calls = [Flaky(None if code == "OK" else error(f"grpc:{code}")) for _ in range(step["calls"])]
            for call in calls:
                try:
                    holdoff.retry(policy)(call)()
                except holdoff.FailureError as failure:
                    checked[holdoff.why(failure).rule] += 1
            assert [call.calls for call in calls] == step.get("attempts_per_call", [1] * step["calls"])
            assert budget.tokens == step["tokens_after"]
    assert checked.keys() == {"total", "budget", "fatal"}
    example = vectors("grpc_a6")["validation"]["tokenRatio"]["example"]
    assert holdoff.GrpcBudget(token_ratio=example["in"]).token_ratio == example["out"]
