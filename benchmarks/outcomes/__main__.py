"""Run chosen rows of the benchmark of outcomes, and print the median and each seed's figure."""

import argparse
import statistics

from benchmarks.outcomes.clients import CONTENDERS, DEFAULTS
from benchmarks.outcomes.table import ROWS, run

parser = argparse.ArgumentParser(prog="python -m benchmarks.outcomes", description=__doc__)
parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help="%(choices)s")
parser.add_argument("--clients", nargs="+", choices=CONTENDERS, default=DEFAULTS, metavar="NAME", help="%(choices)s")
parser.add_argument("--sizes", nargs="+", type=int, default=[50], metavar="N", help="calls a second that are served")
parser.add_argument("--seeds", nargs="+", type=int, default=[0], metavar="N")
args = parser.parse_args()

for name in args.rows:
    row = ROWS[name]
    target = f"within {row.within} of plain" if row.within else row.show(row.target) if row.target else "none"
    print(f"{name}: {row.title} (target: {target})")
    for size in args.sizes:
        for client in (client for client in args.clients if client in row.contenders):
            figures = [run(row, client, size, seed) for seed in args.seeds]
            each = ", ".join(map(row.show, figures)) if len(figures) > 1 else ""
            print(f"  {size:>5} {client:<12}{row.show(statistics.median(figures)):>8}   {each}".rstrip(), flush=True)
