"""An explanation, and its text."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from holdoff.analysis import words
from holdoff.analysis.explain.settings import Item, Kind
from holdoff.analysis.explain.standing import Standing
from holdoff.analysis.explain.verdict import Verdict
from holdoff.analysis.explain.waits import MOST_FAILURES, Ending, WaitTable
from holdoff.core.masking import printable
from holdoff.core.values import spell


@attrs.frozen
class Explanation:
    """What `explain` found. Its text is the whole policy, or only the answer about an error or a state."""

    _policy: str
    _source: str | None
    _kinds: tuple[Kind, ...]
    _rules: tuple[Item, ...]
    _options: tuple[Item, ...]
    _gates: tuple[Item, ...]
    _waits: tuple[WaitTable, ...]
    _error: Verdict | None
    _state: Standing | None

    def to_dict(self) -> dict[str, Any]:
        """What `holdoff explain --json` prints."""
        return {name.removeprefix("_"): part for name, part in json.loads(json.dumps(attrs.asdict(self))).items()}

    def __str__(self) -> str:
        answers = [
            *([_verdict(self._error)] if self._error else []),
            *([_standing(self._state)] if self._state else []),
        ]
        whole = [
            _kinds(self._kinds),
            _items("Rules", self._rules),
            *map(_waits, self._waits),
            _options(self._options),
            _items("Gates", self._gates) if self._gates else ["Gates: none."],
        ]
        sections = [
            [f"Policy {self._policy}" + (f", from {self._source}" if self._source else "")],
            *(answers or whole),
        ]
        return "\n\n".join("\n".join(map(printable, section)) for section in sections)


def _kinds(kinds: Sequence[Kind]) -> Iterator[str]:
    yield "Failures"
    for kind in kinds:
        for place, source in enumerate(dict.fromkeys(kind.sources)):
            yield f"    and also ({source})" if place else f"  {kind.name}: {kind.outcome} ({source})"
            yield from _patterns(text for text, its in zip(kind.patterns, kind.sources, strict=True) if its == source)
    if not any("*" in kind.patterns for kind in kinds):
        yield "  Anything else is fatal, but for holdoff's own codes, such as timeout:attempt, which are transient."


def _patterns(patterns: Iterable[str]) -> Iterator[str]:
    lines = [""]
    for pattern in patterns:  # spaces inside a pattern are no place to break a line
        if lines[-1] and len(lines[-1] + pattern) > words.WIDTH - 8:
            lines.append("")
        lines[-1] += f"{pattern}, "
    yield from (f"      {line.rstrip()}" for line in [*lines[:-1], lines[-1][:-2]])


def _items(title: str, items: Sequence[Item]) -> Iterator[str]:
    yield title
    for item in items:
        yield from words.wrap(f"{item.name}: {item.summary}")
        yield from _columns([(f"{each.name} = {each.text}", f"({each.source})") for each in item.settings], indent=6)


def _options(options: Sequence[Item]) -> Iterator[str]:
    yield "Options"
    for option in options:
        (setting,) = option.settings
        yield from words.wrap(f"{setting.name} = {setting.text} ({setting.source}): {option.summary}")


def _waits(table: WaitTable) -> Iterator[str]:
    yield f"Waits for {words.listing(table.kinds)} failures, if each attempt fails at once with no progress"
    rows = [
        (
            str(row.first) if row.first == row.last else f"{row.first}-{row.last}",
            _range(row.shortest, row.longest),
            _range(row.least_in_all, row.most_in_all),
        )
        for row in table.rows
    ]
    if rows:
        yield from _columns([("failure", "wait", "waited in all"), *rows])
    soon, late = table.with_shortest_waits, table.with_longest_waits
    if table.problem:
        yield from words.wrap(f"They are not known: {table.problem}.")
    elif soon == late:
        yield from words.wrap(f"{(ending := _ending(soon))[0].upper()}{ending[1:]}.")
    else:
        yield from words.wrap(f"With the shortest waits, {_ending(soon)}. With the longest, {_ending(late)}.")
    if table.foreign_rules:
        names = words.listing(table.foreign_rules)
        yield from words.wrap(f"The failures were made up, and {names} may judge real ones otherwise.")


def _ending(ending: Ending | None) -> str:
    if ending is None:
        return f"it has not given up after {MOST_FAILURES} failures"
    return f"failure {ending.failure} gives up by rule {ending.rule}"


def _range(low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"up to {spell(high or 0.0)}" if low is None else f"{spell(low)} or more"
    return spell(low) if spell(low) == spell(high) else f"{spell(low)} to {spell(high)}"


def _verdict(verdict: Verdict) -> Iterator[str]:
    yield f"{verdict.failure} is {verdict.kind}."
    decider = f'The pattern "{verdict.pattern}" ({verdict.source}) matches' if verdict.pattern else "Why"
    yield from words.wrap(f"{decider}: {verdict.reason}.")
    for rival in verdict.passed_over:
        yield from words.wrap(f'Not "{rival.pattern}" ({rival.kind}): {rival.reason}.')
    if verdict.seen_by:
        yield from words.wrap(f"The rules that see it: {', '.join(verdict.seen_by)}.")
    yield from words.wrap(f"As a first failure, {verdict.outcome}.")


def _standing(standing: Standing) -> Iterator[str]:
    yield f"The record, as of {standing.now_is}"
    yield from words.wrap(standing.summary)
    if standing.tallies:
        yield from words.wrap(f"Failures so far: {', '.join(f'{n} {kind}' for kind, n in standing.tallies.items())}.")
    yield from _columns([(limit.rule, limit.summary) for limit in standing.limits])


def _columns(rows: Sequence[Iterable[str]], indent: int = 2) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield " " * indent + "  ".join(map(str.ljust, row, widths)).rstrip()
