"""What a decorator adds to a call that succeeds, and to each retry.

Every library retries `ConnectionError` under a limit, with exponential backoff and jitter. `time.sleep` and
`asyncio.sleep` are stubbed for all of them, so each still works out its wait.
"""

import asyncio
import random
import time
from unittest import mock

import backoff
import opnieuw
import pyresilience
import redress
import stamina
import tenacity
from google.api_core import retry as google

import holdoff
from benchmarks.measuring import Ratio, policy, race

FAILURES = 10  # before each success, in the test of retries
MODES = ("sync", "async")


def hand_written(function):
    def sync(*args, **kwargs):
        attempt = 0
        while True:
            try:
                return function(*args, **kwargs)
            except ConnectionError:
                if attempt == 20:
                    raise
                time.sleep(min(0.1 * 2**attempt, 30) * random.uniform(0.5, 1))
            attempt += 1

    async def in_async(*args, **kwargs):
        attempt = 0
        while True:
            try:
                return await function(*args, **kwargs)
            except ConnectionError:
                if attempt == 20:
                    raise
                await asyncio.sleep(min(0.1 * 2**attempt, 30) * random.uniform(0.5, 1))
            attempt += 1

    return in_async if asyncio.iscoroutinefunction(function) else sync


def peers(mode):
    stamina.instrumentation.set_on_retry_hooks([])
    return {
        "tenacity": tenacity.retry(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(21),
            wait=tenacity.wait_random_exponential(0.1, 30),
            reraise=True,
        ),
        "stamina": stamina.retry(on=ConnectionError, attempts=21, timeout=None),
        "backoff": backoff.on_exception(backoff.expo, ConnectionError, max_tries=21, logger=None, max_value=30),
        "opnieuw": opnieuw.retry(
            retry_on_exceptions=ConnectionError, max_calls_total=21, retry_window_after_first_call_in_seconds=10**6
        ),
        "redress": redress.retry(
            classifier=lambda error: (
                redress.ErrorClass.TRANSIENT if isinstance(error, ConnectionError) else redress.ErrorClass.PERMANENT
            ),
            max_attempts=21,
        ),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(max_attempts=21, delay=0.1, retry_on=(ConnectionError,))
        ),
        "google-api-core": (google.Retry if mode == "sync" else google.AsyncRetry)(
            google.if_exception_type(ConnectionError), initial=0.1, maximum=30, timeout=10**6
        ),
    }


def batch(decorate, mode, failures, calls):
    """A contender for `race`. Its unit is a call, or with failures a retry."""
    made = 0

    def works(argument):
        return argument

    def flaky(argument):
        nonlocal made
        made += 1
        if made % (failures + 1):
            raise ConnectionError("refused")
        return argument

    async def works_async(argument):
        return argument

    async def flaky_async(argument):
        return flaky(argument)

    function = decorate({"sync": (works, flaky), "async": (works_async, flaky_async)}[mode][bool(failures)])

    def sync():
        for _ in range(calls):
            result = function(1)
        return result

    async def in_async():
        for _ in range(calls):
            result = await function(1)
        return result

    def run():
        before = made
        assert (sync() if mode == "sync" else LOOP.run_until_complete(in_async())) == 1
        assert made - before == (calls * (failures + 1) if failures else 0)  # it really did retry
        return calls * (failures or 1)

    return run


LOOP = asyncio.new_event_loop()


def no_sleep(seconds):
    pass


async def no_async_sleep(*args, **kwargs):
    pass


@mock.patch("time.sleep", no_sleep)
@mock.patch("asyncio.sleep", no_async_sleep)
def timings(decorators, rounds):
    figures = {}
    for work, failures, calls in (("first call succeeds", 0, 3000), ("each retry", FAILURES, 100)):
        for mode in MODES:
            contenders = {name: batch(it, mode, failures, calls) for name, it in decorators(mode).items()}
            figures[f"{work}, {mode}"] = race(contenders, rounds)
    return figures


def measure(rounds):
    figures = timings(
        lambda mode: {"hand-written": hand_written, "holdoff": holdoff.retry(policy()), **peers(mode)}, rounds
    )
    ratios = []
    for work, costs in figures.items():
        fastest = min(costs.keys() - {"holdoff", "hand-written"}, key=costs.get)
        if work.startswith("first"):
            targets = {"hand-written": 2, fastest: 1 / 3}
        else:
            targets = {"tenacity": 1 / 3, fastest: None}
        ratios += [Ratio(work, name, costs["holdoff"] / costs[name], target) for name, target in targets.items()]
    return figures, ratios


def measure_with_telemetry(rounds):
    """Last of all, since a provider cannot be unset. The calls run inside one recording span."""
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider

    metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))
    with TracerProvider().get_tracer("benchmark").start_as_current_span("work"):
        figures = timings(
            lambda mode: {"holdoff": holdoff.retry(policy()), "tenacity": peers(mode)["tenacity"]}, rounds
        )
    figures = {f"{work}, with telemetry": costs for work, costs in figures.items()}
    return figures, [Ratio(work, "tenacity", c["holdoff"] / c["tenacity"], None) for work, c in figures.items()]
