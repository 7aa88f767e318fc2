"""The most failures that fit under caps which overlap.

This is a small integer program: maximise the sum of a count for each kind, where each cap limits the sum over some
kinds. Filling one kind after another is not enough, and counting upwards is too slow for a cap of a million.
Gomory's cutting planes, with the lexicographic dual simplex method, solve it in exact arithmetic.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import attrs

Cap = tuple[frozenset[str], int]  # kinds, and how many failures of them may be retried
Row = list[Fraction]  # a value, then its change for each unit of each variable that is now zero

MAX_PIVOTS = 2000


@attrs.frozen
class Packing:
    counts: dict[str, int]  # they fit
    bound: int  # no counts that fit add up to more; these add up to it unless the pivots ran out


def pack(kinds: Sequence[str], caps: Iterable[Cap]) -> Packing:
    """The most failures that fit under the caps, which must cover every kind. In a tie, earlier kinds get more."""
    tightest: dict[frozenset[str], int] = {}
    for capped, limit in caps:
        if capped := capped.intersection(kinds):
            tightest[capped] = min(limit, tightest.get(capped, limit))
    if not kinds:
        return Packing({}, 0)
    rows = _start(kinds, tightest)
    for _ in range(MAX_PIVOTS):
        if (broken := next((row for row in rows if row[0] < 0), None) or _cut(rows)) is None:
            return Packing({kind: int(row[0]) for kind, row in zip(kinds, rows[1:], strict=False)}, int(rows[0][0]))
        rows = _pivot(rows, broken)
    return Packing(_fill_in_order(kinds, tightest), math.floor(rows[0][0]))


def _start(kinds: Sequence[str], caps: dict[frozenset[str], int]) -> list[Row]:
    """Rows for the sum, each count, and the room under each cap. The first kind starts with more than can fit."""
    size, plenty = len(kinds), sum(caps.values())
    counts = [[plenty] + [-1] * size] + [[int(column == i + 1) for column in range(size + 1)] for i in range(1, size)]

    def summed(chosen: Iterable[str]) -> list[int]:
        return [sum(column) for column in zip(*(counts[kinds.index(kind)] for kind in chosen), strict=True)]

    rooms = [[limit - used[0], *(-x for x in used[1:])] for capped, limit in caps.items() for used in [summed(capped)]]
    return [list(map(Fraction, row)) for row in (summed(kinds), *counts, *rooms)]


def _cut(rows: list[Row]) -> Row | None:
    """A row that whole counts keep at or above zero and the present ones do not. None if these are whole."""
    row = next((row for row in rows if row[0].denominator > 1), None)
    return row and [-(row[0] % 1), *(-x % 1 for x in row[1:])]


def _pivot(rows: list[Row], broken: Row) -> list[Row]:
    """Raise the broken row to zero, by the variable that costs the sum least."""
    raising = [column for column in range(1, len(broken)) if broken[column] > 0]
    for row in rows:  # each breaks the ties that those before it left
        if len(raising) == 1:
            break
        gains = {column: row[column] and row[column] / broken[column] for column in raising}
        most = max(gains.values())
        raising = [column for column in raising if gains[column] == most]
    best = raising[0]

    def rewritten(row: Row) -> Row:
        share = row[best] / broken[best]
        if not share:
            return row
        return [share if i == best else x - share * broken[i] if broken[i] else x for i, x in enumerate(row)]

    return list(map(rewritten, rows))


def _fill_in_order(kinds: Sequence[str], caps: dict[frozenset[str], int]) -> dict[str, int]:
    counts = dict.fromkeys(kinds, 0)
    for kind in kinds:
        counts[kind] = min(limit - sum(counts[k] for k in capped) for capped, limit in caps.items() if kind in capped)
    return counts
