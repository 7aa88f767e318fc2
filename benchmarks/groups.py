"""The groups of rows, and the order in which they are printed and measured."""

import contextlib
import os

from benchmarks import (
    adaptive,
    calls,
    executor,
    failures,
    grpc_channel,
    hedging,
    http_transport,
    importing,
    masking,
    pools,
    reconciling,
    successes,
    telemetry,
    window,
)


def groups(short):
    """Each group's name, function and arguments. Those that are nearest to real use come first."""
    rounds, few, many = (7, 20_000, 200_000) if short else (25, 100_000, 1_000_000)
    return {
        "gates": (successes.measure_gates, rounds),
        "gates-metrics": (telemetry.measure_gates, rounds),
        "live": (successes.measure_live, rounds),
        "httpx": (http_transport.measure, rounds),
        "grpc": (grpc_channel.measure, rounds),
        "retry": (failures.measure_plain, rounds),
        "hook": (failures.measure_hook, rounds),
        "deadline": (failures.measure_deadline, rounds),
        "grpc-error": (failures.measure_grpc_error, rounds),
        "httpx-error": (failures.measure_httpx_error, rounds),
        "not-retried": (failures.measure_not_retried, rounds),
        "window": (window.measure, rounds),
        "masking": (masking.measure,),
        "calls": (calls.measure, rounds),
        "bucket": (pools.measure_bucket, rounds),
        "queue": (pools.measure_queue, rounds),
        "waiting": (pools.measure_waiting, few, many),
        "executor": (executor.measure, rounds),
        "adaptive-rate": (adaptive.measure_rate_cost, rounds),
        "adaptive-concurrency": (adaptive.measure_concurrency_cost, rounds),
        "quota": (adaptive.measure_quota, short),
        "capacity": (adaptive.measure_capacity, short),
        "misled": (adaptive.measure_hard_cases, short),
        "import": (importing.measure, rounds),
        "reconcile": (reconciling.measure,),
        "hedge": (hedging.measure, short),
        "hedge-cost": (hedging.measure_cost, rounds),
        "hedge-grpc": (hedging.measure_grpc, short),
        "telemetry": (telemetry.measure_calls, rounds),
    }


TRIES = 3  # a group that fails is measured again, since a burst of other work can slow one contender alone
NAMES = list(groups(short=True))
SET_A_PROVIDER = {"gates-metrics", "telemetry"}  # measured last, since it cannot be unset


def measure(names, short):
    """The figures and ratios of the named groups. Logging is at its default, and each library pays for its lines."""
    chosen = {name: group for name, group in groups(short).items() if name in names}
    results = {}
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        for name in sorted(chosen, key=lambda name: name in SET_A_PROVIDER):
            function, *arguments = chosen[name]
            for _ in range(TRIES):
                results[name] = function(*arguments)
                if all(row.verdict != "FAILED" for row in results[name][1]):
                    break
    figures, ratios = {}, []
    for more_figures, more_ratios in map(results.get, chosen):
        figures |= more_figures
        ratios += more_ratios
    return figures, ratios
