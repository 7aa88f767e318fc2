"""Does the simulator take 100,000 clients within a minute, at a cost in step with the attempts?

    python benchmarks/simulate.py

Each case runs at two sizes in this one process. Exits 1 if the larger takes over a minute, or if an attempt
costs clearly more there. Times are processor time: the simulator has one thread and never waits, so that is what
an idle machine would take.
"""

import gc
import sys
import time

import holdoff
from holdoff import Backoff, CircuitBreaker, Classify, ConcurrencyLimit, Fleet, Outage, RetryBudget, TokenBucket

SMALL, LARGE = 10_000, 100_000
MOST_SECONDS = 60
MOST_RATIO = 3  # linear cost gives 1, up to 2 with the garbage collector and the caches; quadratic cost gives 10


def shipped(name):
    return holdoff.load(env={}).policy(name)


def every_gate(clients):
    """The gates grow with the clients, so that both sizes meet them in the same way."""
    gates = (
        TokenBucket(clients / 30),
        RetryBudget(floor=clients / 300),
        CircuitBreaker(),
        ConcurrencyLimit(clients // 100),
    )
    return holdoff.Policy(Classify(transient=["UNAVAILABLE"]), holdoff.TotalLimit(10), Backoff(0.5, max=10), *gates)


CASES = {
    "grpc": lambda n: (shipped("grpc"), Outage(clients=n)),
    "flyte-sdk, one queue": lambda n: (shipped("flyte-sdk"), Outage(clients=n, driver="queue", workers=20)),
    "flyte-sdk, a process each": lambda n: (shipped("flyte-sdk"), Outage(clients=n, processes=n)),
    "all four gates, one queue": lambda n: (every_gate(n), Outage(clients=n, driver="queue")),
    "flyte-backend, a fleet": lambda n: (shipped("flyte-backend"), Fleet(jobs=n)),
}


def measure(policy, workload):
    """Attempts, seconds, and seconds for each attempt."""
    gc.collect()  # or this run would pay for the last one's garbage
    began = time.process_time()
    (result,) = holdoff.simulate(policy, workload=workload).results.values()
    seconds = time.process_time() - began
    assert not result.unfinished
    return result.attempts, seconds, seconds / result.attempts


def main():
    print(f"{f'{LARGE:,} clients':<28}{'attempts':>10}{'seconds':>9}{'µs each':>9}  against {SMALL:,}")
    failed = False
    for name, case in CASES.items():
        *_, small_cost = measure(*case(SMALL))
        attempts, seconds, cost = measure(*case(LARGE))
        ratio = cost / small_cost
        problems = ["TOO SLOW"] * (seconds > MOST_SECONDS) + ["NOT LINEAR"] * (ratio > MOST_RATIO)
        print(f"{name:<28}{attempts:>10,}{seconds:>9.1f}{cost * 1e6:>9.1f}  {ratio:.2f}x", *problems, flush=True)
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
