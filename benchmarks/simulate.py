"""The simulator: what gates add to an attempt, and whether its cost keeps in step with the attempts."""

import gc
import time

import holdoff
from benchmarks.measuring import MARGIN, Ratio
from holdoff import Backoff, CircuitBreaker, Classify, ConcurrencyLimit, Fleet, Outage, RetryBudget, TokenBucket

MOST_GROWTH = 2  # in an attempt's cost, for ten times the clients. Linear cost gives about 1, and quadratic cost 10.
UNGATED = "grpc"
# The target for an attempt among 100,000 clients, as a multiple of one with no gate, and the margin over it.
TARGETS = {
    "flyte-sdk, one queue": (4.9, MARGIN),
    "flyte-sdk, a process each": (4.4, MARGIN),
    "all four gates, one queue": (6.9, 1.75),  # which is missed, since each attempt is asked about five times
}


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
    UNGATED: lambda n: (shipped("grpc").replace(budget=False), Outage(clients=n)),
    "flyte-sdk, one queue": lambda n: (shipped("flyte-sdk"), Outage(clients=n, driver="queue", workers=20)),
    "flyte-sdk, a process each": lambda n: (shipped("flyte-sdk"), Outage(clients=n, processes=n)),
    "all four gates, one queue": lambda n: (every_gate(n), Outage(clients=n, driver="queue")),
    "flyte-backend, a fleet": lambda n: (shipped("flyte-backend"), Fleet(jobs=n)),
}


def run(policy, workload):
    gc.collect()  # or this run would pay for the last one's garbage
    began = time.process_time()
    (result,) = holdoff.simulate(policy, workload=workload).results.values()
    seconds = time.process_time() - began
    assert not result.unfinished
    return {"attempts": result.attempts, "seconds": seconds, "each attempt": seconds / result.attempts * 1e6}


def measure(short):
    """The short form has no targets: its 1,000 clients are too few to build a backlog, as the others do."""
    few, many = (1_000, 10_000) if short else (10_000, 100_000)
    figures, costs, ratios = {}, {}, []
    for name, case in CASES.items():
        small, large = run(*case(few)), run(*case(many))
        figures[f"simulating {many:,}, {name}"], costs[name] = large, large["each attempt"]
        growth = costs[name] / small["each attempt"]
        ratios.append(Ratio(f"simulating {many:,}, {name}", f"{few:,}", growth, None if short else MOST_GROWTH))
    for name, (target, margin) in TARGETS.items():
        work, cost = f"simulating {many:,}, {name}", costs[name] / costs[UNGATED]
        ratios.append(Ratio(work, "no gate", cost, None if short else target, margin))
    return figures, ratios
