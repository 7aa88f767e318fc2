"""`RetryExecutor` against `ThreadPoolExecutor`, on calls that do nothing, so that only the pools are measured."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measuring import PLENTY, Ratio, policy, race
from holdoff import RetryExecutor, TokenBucket

WORKERS, CALLS = 8, 5_000


def echo(value):
    return value


def mapping(new_executor):
    def batch():
        with new_executor() as executor:
            assert sum(executor.map(echo, range(CALLS))) == sum(range(CALLS))
        return CALLS

    return batch


def measure(rounds):
    """By the wall clock, since threads that wait for each other lose throughput and use no CPU."""
    contenders = {
        "ThreadPoolExecutor": mapping(lambda: ThreadPoolExecutor(WORKERS)),
        "holdoff": mapping(lambda: RetryExecutor(policy(), WORKERS)),
        "holdoff, limiter": mapping(lambda: RetryExecutor(policy(TokenBucket(PLENTY, PLENTY)), WORKERS)),
    }
    costs = race(contenders, rounds, time.perf_counter)
    return {"executor call (wall time)": costs}, [
        Ratio("executor", "thread pool", costs["holdoff"] / costs["ThreadPoolExecutor"], 2),
        Ratio("executor, limiter", "thread pool", costs["holdoff, limiter"] / costs["ThreadPoolExecutor"], None),
    ]
