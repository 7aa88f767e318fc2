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
# At 0 a value, and from 1 its change for each unit of each variable that is now zero. Most are 0, and are left out.
Row = dict[int, int | Fraction]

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
        _pivot(rows, {**broken})
    return Packing(_fill_in_order(kinds, tightest), math.floor(rows[0][0]))


def _start(kinds: Sequence[str], caps: dict[frozenset[str], int]) -> list[Row]:
    """Rows for the sum, each count, and the room under each cap. The first kind starts with more than can fit."""
    counts: dict[str, Row] = {kind: {0: 0, column: 1} for column, kind in enumerate(kinds, 1)}
    counts[kinds[0]] = {0: sum(caps.values()), **dict.fromkeys(range(1, len(kinds) + 1), -1)}

    def summed(start: int, sign: int, chosen: Iterable[str]) -> Row:
        row: Row = {0: start}
        for kind in chosen:
            _add(row, sign, counts[kind])
        return row

    return [summed(0, 1, kinds), *counts.values(), *(summed(limit, -1, capped) for capped, limit in caps.items())]


def _cut(rows: list[Row]) -> Row | None:
    """A row that whole counts keep at or above zero and the present ones do not. None if these are whole."""
    row = next((row for row in rows if row[0].denominator > 1), None)
    return row and {column: -x % 1 if column else -(x % 1) for column, x in row.items() if x % 1}


def _pivot(rows: list[Row], broken: Row) -> None:
    """Raise the broken row to zero, by the variable that costs the sum least."""
    raising = {column for column, x in broken.items() if column and x > 0}
    for row in rows:  # each breaks the ties that those before it left
        if len(raising) == 1:
            break
        if gains := {column: _divided(row[column], broken[column]) for column in row.keys() & raising}:
            if (most := max(gains.values())) > 0 or len(gains) == len(raising):
                raising = {column for column, gain in gains.items() if gain == most}
            else:  # the others gain nothing, which is more
                raising -= gains.keys()
    best = min(raising)
    for row in rows:
        if best in row:
            _add(row, -(share := _divided(row[best], broken[best])), broken)
            row[best] = share


def _add(row: Row, times: int | Fraction, other: Row) -> None:
    for column, x in other.items():
        row[column] = row.get(column, 0) + times * x
        if column and not row[column]:
            del row[column]


def _divided(one: int | Fraction, other: int | Fraction) -> int | Fraction:
    """A whole number where it can be, since those are many times quicker."""
    return Fraction(one, other) if one % other else one // other


def _fill_in_order(kinds: Sequence[str], caps: dict[frozenset[str], int]) -> dict[str, int]:
    counts = dict.fromkeys(kinds, 0)
    for kind in kinds:
        counts[kind] = min(limit - sum(counts[k] for k in capped) for capped, limit in caps.items() if kind in capped)
    return counts
