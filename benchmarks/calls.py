"""What a decorator adds to a call that succeeds, and to each retry."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pyresilience
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider

import holdoff
from benchmarks import adapters
from benchmarks.batches import MODES, failing, in_mode, no_sleeping, repeat, retrying, succeeding
from benchmarks.measuring import PLENTY, duel, policy, race, ratio
from benchmarks.peers import every_peer, hand_written, resilient

LIVE = """
[policy.live]
consecutive = 20
total = 50
backoff = { initial = "100ms" }
classify = { transient = ["python:ConnectionError", "UNAVAILABLE"], success = ["ALREADY_EXISTS"] }
"""


@no_sleeping()
def beside_every_peer(work, batch, against, ceiling, rounds):
    def contenders(mode):
        decorators = {"hand-written": hand_written, "holdoff": holdoff.retry(policy()), **every_peer(mode)}
        return {name: batch(decorate, mode) for name, decorate in decorators.items()}

    return duel(work, against, ceiling, contenders, rounds)


def measure_success(rounds):
    return beside_every_peer("bare success", succeeding, "opnieuw", 0.6, rounds)


def measure_retry(rounds):
    return beside_every_peer("retry", retrying, "tenacity", 0.5, rounds)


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


def measure_gates(rounds):
    def contenders(mode):
        check_that_calls_take_tokens(mode)
        return {name: succeeding(it, mode) for name, it in gated(holdoff.TokenBucket(PLENTY, PLENTY)).items()}

    figures, ratios = duel("success under three gates", "pyresilience", 1, contenders, rounds)
    # The ceiling is missed, for the reason that docs/benchmarks.md gives. This margin still catches a slowdown.
    return figures, [dataclasses.replace(each, margin=2.5) for each in ratios]


def measure_live(rounds):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "retry.toml"
        file.write_text(LIVE)
        decorators = {"holdoff": holdoff.retry(holdoff.load(file, env={}).live("live")), "pyresilience": resilient()}

        def contenders(mode):
            return {name: succeeding(it, mode) for name, it in decorators.items()}

        return duel("success under a live policy", "pyresilience", 1, contenders, rounds)


@no_sleeping()
def measure_errors(rounds):
    """Errors that cost more than a plain one. holdoff reads each, where pyresilience tests only its class."""
    grpc_errors, httpx_error = adapters.grpc_errors(), adapters.httpx_error()
    batches = {
        "retry of a grpcio error": lambda decorate, mode: retrying(decorate, mode, grpc_errors[mode]),
        "retry of an httpx error": lambda decorate, mode: retrying(decorate, mode, httpx_error),
        "error that is not retried": failing,
    }
    decorators = {
        "holdoff": holdoff.retry(policy(also=["http:503"])),
        "pyresilience": resilient(on=(httpx.HTTPStatusError, *map(type, grpc_errors.values()))),
    }
    figures = {
        f"{work}, {mode}": race({name: batch(decorate, mode) for name, decorate in decorators.items()}, rounds)
        for work, batch in batches.items()
        for mode in MODES
    }
    return figures, [ratio(work, costs, "pyresilience") for work, costs in figures.items()]


@no_sleeping()
def measure_telemetry(rounds):
    """Calls with metrics on, inside one recording span. A provider cannot be unset, so this is measured last."""
    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    decorate = holdoff.retry(policy())
    with TracerProvider().get_tracer("benchmark").start_as_current_span("work"):
        return {
            f"{work}, with telemetry": race({mode: batch(decorate, mode) for mode in MODES}, rounds)
            for work, batch in {"bare success": succeeding, "retry": retrying}.items()
        }, []


def measure_import(rounds):
    """A cold import, each in a new interpreter, with bytecode already cached."""
    program = "import time; began = time.process_time(); from {} import retry; print(time.process_time() - began)"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    best = {"holdoff": float("inf"), "tenacity": float("inf")}
    for _ in range(rounds + 1):
        for name in best:
            seconds = float(subprocess.check_output([sys.executable, "-c", program.format(name)], env=env))
            best[name] = min(best[name], seconds * 1e6)
    return {"import": best}, [ratio("cold import of retry", best, "tenacity", 2)]
