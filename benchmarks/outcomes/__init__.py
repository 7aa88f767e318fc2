"""What becomes of calls and of their server in a fault, under each library's defaults, in virtual time."""

import functools

from benchmarks.measuring import Ratio
from benchmarks.outcomes.clients import CONTENDERS, DEFAULTS
from benchmarks.outcomes.table import ROWS, figure

# The default budget was tuned on other seeds, and not on the sizes 30 and 120. Keep it so.
SEEDS, SIZES = (1000, 1001, 1002, 1003, 1004), (50, 30, 120)
SHORT_SEEDS, SHORT_SIZES = SEEDS[:1], (30,)
COMPARED_IN_SHORT = ("stall", "outage", "blip")


@functools.cache  # the figures never vary, so a failure is not measured again
def measure(short):
    """Prints the table for the first size. The default is judged on its worst size."""
    seeds, sizes = (SHORT_SEEDS, SHORT_SIZES) if short else (SEEDS, SIZES)
    print(f"Outcomes, at a server that serves {sizes[0]} a second\n{'':<54}" + "".join(map(cell, CONTENDERS)))
    for name, row in ROWS.items():
        if short and not row.is_judged:
            continue
        figures = dict.fromkeys(CONTENDERS, "")
        for contender in row.contenders:
            if contender in DEFAULTS:
                figures[contender] = row.show(figure(row, contender, sizes[0], seeds))
            elif not short or name in COMPARED_IN_SHORT:
                figures[contender] = row.show(figure(row, contender, sizes[0], seeds[:1] if row.is_steady else seeds))
        print(f"{row.title:<54}{''.join(map(cell, figures.values(), figures))}".rstrip(), flush=True)
    print()
    return {}, [
        verdict(name, contender, sizes, seeds)
        for name, row in ROWS.items()
        for contender in DEFAULTS
        if row.is_judged and contender in row.contenders
    ]


def cell(text, column=None):
    return text.rjust(max(len(column or text), 6) + 2)


def verdict(name, contender, sizes, seeds):
    """A share of successes is turned about, since for every `Ratio` lower is better."""
    row = ROWS[name]
    ours, work = [figure(row, contender, size, seeds) for size in sizes], f"{name}, {contender}"
    if row.within is not None:
        plain = [figure(row, f"{contender} plain", size, seeds) for size in sizes]
        lost = max(theirs - mine for theirs, mine in zip(plain, ours, strict=True))
        return Ratio(f"{work}: points of success lost", "plain retries", lost, row.within, margin=1)
    if row.unit == "%":
        return Ratio(f"{work}: % that fail", "", 100 - min(ours), 100 - row.target, margin=1)
    return Ratio(f"{work}: {'seconds' if row.unit else 'attempts'}", "", max(ours), row.target, row.margin)
