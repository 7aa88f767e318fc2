"""The adaptive gates against their targets. Virtual time gives one answer for a seed, so those rows have no margin."""

import itertools
import statistics

import holdoff
from benchmarks import quotas
from benchmarks.batches import succeeding
from benchmarks.measuring import PLENTY, Ratio, duel, policy

SEED = 7001  # the controllers were tuned on seeds below 10
ALL_QUOTAS = list(itertools.product((20, 200, 2000), (None, 1), (1, 4, 16)))  # rate, window, clients
SOME_QUOTAS = [(20, 1, 1), (20, None, 16), (200, None, 4), (200, 1, 4)]
CALL = 0.1  # seconds, unloaded


def measure_quota(short):
    cases = SOME_QUOTAS if short else ALL_QUOTAS
    figures, worst = {}, {}
    for name, gate in quotas.CONTENDERS.items():
        uses = [quotas.run(gate, SEED, quota=[q, q / 2, q], window=w, processes=n) for q, w, n in cases]
        for (q, w, n), use in zip(cases, uses, strict=True):
            row = figures.setdefault(f"% of {q}/s in {'windows' if w else 'a bucket'}, {n} clients", {})
            row |= {f"{name} used": use.used, f"{name} refused": use.refused}
        large = [use for (q, _, n), use in zip(cases, uses, strict=True) if q / n >= 50]
        shared = [use.fairness for (_, _, n), use in zip(cases, uses, strict=True) if n > 1]
        worst[name] = figures[f"% over all quotas, {name}"] = {
            "mean used": statistics.mean(use.used for use in uses),
            "least used": min(use.used for use in uses),
            "most refused at 50/s or more": max(use.refused for use in large),
            "most refused": max(use.refused for use in uses),
            "mean fairness": statistics.mean(shared),
            "least fairness": min(shared),
        }
    ours = worst["holdoff"]
    return figures, [
        Ratio(f"% of a quota unused, worst of {len(cases)}", "", 100 - ours["least used"], 10, margin=1),
        Ratio("% refused at a share of 50/s or more, worst", "", ours["most refused at 50/s or more"], 2, margin=1),
    ]


def queueing(gates, **settings):
    kinds = holdoff.Classify(transient="timeout:*", throttled="http:429")
    rules = kinds, holdoff.TotalLimit(10**6), holdoff.Backoff(0.1, max=10)
    workload = holdoff.Traffic(latency=CALL, variation=0.5, **settings)
    simulation = holdoff.simulate(
        holdoff.Policy(*rules, *gates, attempt_timeout=1, budget=False), workload=workload, seed=SEED
    )
    (result,) = simulation.results.values()
    use = result.server
    return {"% used": 100 * use.used, "times the latency": (use.latency or 1) / CALL, "% fairness": 100 * use.fairness}


def measure_capacity(short):
    """A server that queues. botocore is left out: its limiter sees only throttling, and there is none here."""
    contenders = {"holdoff": [holdoff.AdaptiveConcurrency()]} | ({} if short else {"plain backoff": []})
    figures, ratios = {}, []
    for clients, slots in (1, [16, 4, 32]), (3, [20, 5, 28]), (4, [16, 4, 32]):
        for name, gates in contenders.items():
            figures[f"slots, {clients} clients, {name}"] = queueing(gates, slots=slots, processes=clients)
        ours = figures[f"slots, {clients} clients, holdoff"]
        ratios += [
            Ratio(f"% of capacity unused or wasted, {clients} clients", "", 100 - ours["% used"], 5, margin=1),
            Ratio(f"median latency, {clients} clients", "unloaded", ours["times the latency"], 1.8, margin=1),
        ]
    return figures, ratios


def measure_hard_cases(short):
    """Where a controller can be misled. They have no target, so the short form leaves them out."""
    if short:
        return {}, []
    cases = {
        "0.1% stray": {"stray": 0.001},
        "1% stray": {"stray": 0.01},
        "5% stray": {"stray": 0.05},
        "others sending half of it": {"others": 100},
        "others sending 1.5 times it": {"others": 300},
    }
    figures = {}
    for case, settings in cases.items():
        uses = {name: quotas.run(gate, SEED, quota=200, **settings) for name, gate in quotas.CONTENDERS.items()}
        figures[f"% of 200/s used, {case}"] = {name: use.used for name, use in uses.items()}
        figures[f"% refused, {case}"] = {name: use.refused for name, use in uses.items()}
    served = {name: quotas.run(gate, SEED, stray=0.01, workers=4).served for name, gate in quotas.CONTENDERS.items()}
    figures["% of plain backoff's successes, 1% stray and no quota"] = {
        name: 100 * count / served["plain backoff"] for name, count in served.items()
    }
    crowds = {
        "16 slots, others send 70/s": {"slots": 16, "others": 70},
        "16 slots, others send 125/s": {"slots": 16, "others": 125},
        "16 slots, 15% stray": {"slots": 16, "stray": 0.15},
        "2 slots": {"slots": 2},
        "8 slots, 16 clients": {"slots": 8, "processes": 16, "workers": 16},
    }
    for case, settings in crowds.items():
        for name, gates in {"holdoff": [holdoff.AdaptiveConcurrency()], "plain backoff": []}.items():
            figures[f"{case}, {name}"] = queueing(gates, until=90, **settings)
    return figures, []


def measure_cost(adaptive, fixed, rounds):
    gates = {"holdoff": adaptive, type(fixed).__name__: fixed}

    def contenders(mode):
        return {name: succeeding(holdoff.retry(policy(gate)), mode) for name, gate in gates.items()}

    return duel(f"success under {type(adaptive).__name__}", type(fixed).__name__, 2, contenders, rounds)


def measure_rate_cost(rounds):
    """The cost of a success. The ceiling makes the gate count tokens, as it does once it has been throttled."""
    return measure_cost(holdoff.AdaptiveRate(ceiling=PLENTY), holdoff.TokenBucket(PLENTY, PLENTY), rounds)


def measure_concurrency_cost(rounds):
    return measure_cost(holdoff.AdaptiveConcurrency(), holdoff.ConcurrencyLimit(4), rounds)
