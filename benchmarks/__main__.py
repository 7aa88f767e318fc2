"""Print the figures and ratios, and write them as JSON and a chart. Exits 1 if a ratio is clearly off target."""

import argparse
import dataclasses
import json
import logging
import platform
import sys
from pathlib import Path

from benchmarks import calls, chart, importing, pools, reconciling

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--short", action="store_true", help="fewer rounds, and a fifth of the waiting items")
parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
args = parser.parse_args()

logging.disable()
rounds, few, many = (7, 20_000, 200_000) if args.short else (25, 100_000, 1_000_000)
figures, ratios = {}, []
for measure in (
    lambda: calls.measure(rounds),
    lambda: pools.measure(rounds, few, many),
    lambda: importing.measure(rounds),
    reconciling.measure,
    lambda: calls.measure_with_telemetry(rounds),
):
    more_figures, more_ratios = measure()
    figures |= more_figures
    ratios += more_ratios

print("Microseconds of CPU, unless it says bytes")
for work, costs in figures.items():
    print(f"  {work}: " + ", ".join(f"{name} {cost:,.2f}" for name, cost in costs.items()))
print(f"\n{'Work':<44}{'Against':<17}{'Ratio':>6}{'Target':>8}")
for row in ratios:
    target = f"{row.target:.2f}" if row.target else ""
    print(f"{row.work:<44}{row.against:<17}{row.ratio:>6.2f}{target:>8}  {row.verdict}")

args.out.mkdir(parents=True, exist_ok=True)
rows = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in ratios]
report = {"python": platform.python_version(), "machine": platform.machine(), "figures": figures, "ratios": rows}
(args.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
chart.draw(figures, args.out / "calls.png")
print(f"\nWrote results.json and calls.png in {args.out}")
sys.exit(any(row.verdict == "FAILED" for row in ratios))
