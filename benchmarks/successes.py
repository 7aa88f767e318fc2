"""A call that succeeds at once, under a policy that has work to do before it."""

import tempfile
from pathlib import Path

import pyresilience

import holdoff
from benchmarks.batches import in_mode, repeat, succeeding
from benchmarks.measuring import PLENTY, duel, policy
from benchmarks.peers import resilient

LIVE = """
[policy.live]
consecutive = 20
total = 50
backoff = { initial = "100ms" }
classify = { transient = ["python:ConnectionError", "UNAVAILABLE"], success = ["ALREADY_EXISTS"] }
"""


def gated(bucket):
    """Each library with its own limiter, budget and breaker. Both limiters have the settings of `bucket`."""
    return {
        "holdoff": holdoff.retry(policy(bucket, holdoff.RetryBudget(), holdoff.CircuitBreaker())),
        "pyresilience": resilient(
            rate_limiter=pyresilience.RateLimiterConfig(int(bucket.burst), period=bucket.burst / bucket.rate),
            retry_budget=pyresilience.RetryBudgetConfig(),
            # Like holdoff's, it judges a failure rate over a window. By default it would only count failures in a row.
            circuit_breaker=pyresilience.CircuitBreakerConfig(sliding_window_size=100, minimum_calls=20),
        ),
    }


def check_that_calls_take_tokens(mode):
    """Check that both libraries' calls take a token. A batch cannot show it, since its limiter is always full."""
    bucket = holdoff.TokenBucket(1 / 3600, 1)
    ours, theirs = (decorate(in_mode(abs, mode)) for decorate in gated(bucket).values())
    assert repeat(ours, 1, mode, 1) == (1, 0)
    assert not bucket.try_acquire()
    assert repeat(theirs, 1, mode, 2, catching=pyresilience.RateLimitExceededError) == (1, 1)


def measure_gates(rounds, work="success under three gates", target=0.6):
    def contenders(mode):
        check_that_calls_take_tokens(mode)
        return {name: succeeding(it, mode) for name, it in gated(holdoff.TokenBucket(PLENTY, PLENTY)).items()}

    return duel(work, target, contenders, rounds)


def measure_live(rounds):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "retry.toml"
        file.write_text(LIVE)
        decorators = {"holdoff": holdoff.retry(holdoff.load(file, env={}).live("live")), "pyresilience": resilient()}

        def contenders(mode):
            return {name: succeeding(it, mode) for name, it in decorators.items()}

        return duel("success under a live policy", 1 / 3, contenders, rounds)
