"""Print the figures and ratios, and write them as JSON and a chart. Exits 1 if a ratio is clearly off target."""

import argparse
import contextlib
import dataclasses
import gc
import json
import os
import platform
import sys
from pathlib import Path

from benchmarks import (
    adapters,
    adaptive,
    calls,
    growth,
    hedging,
    http_clients,
    outcomes,
    pools,
    reconciling,
    simulate,
    status,
)

TRIES = 3  # a group that fails is measured again, since a burst of other work can slow one contender alone
CHARTED = [f"{work}, {mode}" for work in ("bare success", "retry") for mode in ("sync", "async")]


def groups(short):
    """Each group's name, function and arguments, in the order in which they are measured."""
    rounds, few, many = (7, 20_000, 200_000) if short else (25, 100_000, 1_000_000)
    return {
        "outcomes": (outcomes.measure, short),
        "success": (calls.measure_success, rounds),
        "gates": (calls.measure_gates, rounds),
        "live": (calls.measure_live, rounds),
        "retry": (calls.measure_retry, rounds),
        "httpx": (adapters.measure_httpx, rounds),
        **{name: (http_clients.measure, name, rounds) for name in http_clients.CLIENTS},
        "grpc": (adapters.measure_grpc, rounds),
        "queue": (pools.measure_queue, rounds),
        "held": (pools.measure_held, rounds),
        "executor-8": (pools.measure_few_threads, rounds),
        "executor-1000": (pools.measure_many_threads, rounds),
        "waiting": (growth.measure_waiting, few, many),
        "simulate": (simulate.measure, short),
        "reconcile": (growth.measure_reconciling,),
        "status": (status.measure, short),
        "batches": (reconciling.measure_batches,),
        **({} if short else {"release": (reconciling.measure_against_release,)}),
        "window": (growth.measure_window, rounds),
        "masking": (growth.measure_masking,),
        "errors": (calls.measure_errors, rounds),
        "import": (calls.measure_import, rounds),
        "adaptive-rate": (adaptive.measure_rate_cost, rounds),
        "adaptive-concurrency": (adaptive.measure_concurrency_cost, rounds),
        "quota": (adaptive.measure_quota, short),
        "capacity": (adaptive.measure_capacity, short),
        "misled": (adaptive.measure_hard_cases, short),
        "hedge": (hedging.measure, short),
        "hedge-cost": (hedging.measure_cost, rounds),
        "hedge-grpc": (hedging.measure_grpc, short),
        "telemetry": (calls.measure_telemetry, rounds),  # last, since its provider cannot be unset
    }


def measure(chosen):
    """The figures and ratios of some groups. Logging is at its default, and each library pays for its lines."""
    all_figures, all_ratios = {}, []
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        for function, *arguments in chosen:
            for _ in range(TRIES):
                figures, ratios = function(*arguments)
                if all(row.verdict != "FAILED" for row in ratios):
                    break
            all_figures |= figures
            all_ratios += ratios
    return all_figures, all_ratios


def draw(figures, path):
    from matplotlib.figure import Figure  # it is slow to import

    picture = Figure(figsize=(10, 6), layout="constrained")
    for axes, work in zip(picture.subplots(2, 2).flat, CHARTED, strict=True):
        names, costs = zip(*sorted(figures[work].items(), key=lambda pair: -pair[1]), strict=True)
        bars = axes.barh(names, costs, color=["#c2410c" if name == "holdoff" else "#94a3b8" for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=work, xlabel="microseconds (lower is better)", xlim=(0, max(costs) * 1.15))
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=100)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--short", action="store_true", help="fewer rounds, and smaller jobs")
parser.add_argument(
    "--only", action="append", choices=groups(False), metavar="NAME", help="a group of rows; repeatable: %(choices)s"
)
parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
args = parser.parse_args()

gc.freeze()  # so that no batch pays to look through what the peers and clients imported
figures, ratios = measure(group for name, group in groups(args.short).items() if not args.only or name in args.only)

if figures:
    print("Microseconds of CPU, unless it says otherwise")
for work, costs in figures.items():
    print(f"  {work}: " + ", ".join(f"{name} {cost:,.2f}" for name, cost in costs.items()))
print(f"\n{'Work':<52}{'Against':<18}{'Ratio':>6}{'Target':>8}")
for row in ratios:
    target = f"{row.target:.2f}" if row.target is not None else ""
    print(f"{row.work:<52}{row.against:<18}{row.ratio:>6.2f}{target:>8}  {row.verdict}")

args.out.mkdir(parents=True, exist_ok=True)
rows = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in ratios]
report = {"python": platform.python_version(), "machine": platform.machine(), "figures": figures, "ratios": rows}
(args.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
print(f"\nWrote {args.out / 'results.json'}")
if figures.keys() >= set(CHARTED):
    draw(figures, args.out / "calls.png")
    print(f"Wrote {args.out / 'calls.png'}")
sys.exit(any(row.verdict == "FAILED" for row in ratios))
