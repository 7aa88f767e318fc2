"""Print the figures and ratios, and write them as JSON and a chart. Exits 1 if a ratio is clearly off target."""

import argparse
import dataclasses
import json
import platform
import sys
from pathlib import Path

from benchmarks import groups

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--short", action="store_true", help="fewer rounds, and a fifth of the waiting items")
parser.add_argument(
    "--only", action="append", choices=groups.NAMES, metavar="NAME", help="a group of rows; repeatable: %(choices)s"
)
parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
args = parser.parse_args()

names = args.only or groups.NAMES
figures, ratios = groups.measure(names, args.short)

print("Microseconds of CPU, unless it says otherwise")
for work, costs in figures.items():
    print(f"  {work}: " + ", ".join(f"{name} {cost:,.2f}" for name, cost in costs.items()))
print(f"\n{'Work':<48}{'Against':<17}{'Ratio':>6}{'Target':>8}")
for row in ratios:
    target = f"{row.target:.2f}" if row.target else ""
    print(f"{row.work:<48}{row.against:<17}{row.ratio:>6.2f}{target:>8}  {row.verdict}")

args.out.mkdir(parents=True, exist_ok=True)
rows = [dataclasses.asdict(row) | {"verdict": row.verdict} for row in ratios]
report = {"python": platform.python_version(), "machine": platform.machine(), "figures": figures, "ratios": rows}
(args.out / "results.json").write_text(json.dumps(report, indent=2) + "\n")
print(f"\nWrote {args.out / 'results.json'}")
if "calls" in names:
    from benchmarks import chart  # matplotlib is slow to import

    chart.draw(figures, args.out / "calls.png")
    print(f"Wrote {args.out / 'calls.png'}")
sys.exit(any(row.verdict == "FAILED" for row in ratios))
