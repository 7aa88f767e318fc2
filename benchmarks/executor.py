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
    """Time the pools by the wall clock, since threads that wait for each other lose throughput and use no CPU."""
    contenders = {
        "ThreadPoolExecutor": mapping(lambda: ThreadPoolExecutor(WORKERS)),
        "holdoff": mapping(lambda: RetryExecutor(policy(), WORKERS)),
        "holdoff, limiter": mapping(lambda: RetryExecutor(policy(TokenBucket(PLENTY, PLENTY)), WORKERS)),
    }
    # Each batch is a race of its own, and so starts after a collection. Otherwise one contender would always pay for
    # the full collection that an earlier one's futures had brought on.
    laps = [race({name: batch}, 1, time.perf_counter) for _ in range(rounds) for name, batch in contenders.items()]
    costs = {name: min(lap[name] for lap in laps if name in lap) for name in contenders}
    return {"executor call (wall time)": costs}, [
        Ratio("executor", "thread pool", costs["holdoff"] / costs["ThreadPoolExecutor"], 2),
        Ratio("executor, limiter", "thread pool", costs["holdoff, limiter"] / costs["ThreadPoolExecutor"], None),
    ]
