"""What `check` found, as data and as text."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from holdoff.analysis.words import counted, wrap
from holdoff.core.events import Event
from holdoff.core.masking import printable
from holdoff.core.rule import Rule
from holdoff.core.values import spell

Trace = Iterator[tuple[float, Event]]


@attrs.frozen
class Note:
    """A warning. `code` and `subject` are for programs."""

    code: str
    subject: str
    text: str


@attrs.frozen
class Cycle:
    """One way to run for ever."""

    kind: str
    declared: bool  # the policy lists the kind in `endless`
    attempts_per_hour: float | None  # None: it need not wait at all
    text: str


@attrs.frozen(kw_only=True)
class Report:
    """The worst that one key can suffer under a policy. No gate or time-out is counted on to end it sooner."""

    name: str
    bounded: bool | None  # None: not known, and `problems` or `warnings` says why
    max_attempts: int | None = None  # an upper bound
    max_sends: int | None = None  # the same, with each copy that a hedge may send
    exact: bool = False  # the witness reaches it
    witness_attempts: int | None = None  # None: there is no witness
    max_wait: float | None = None  # an upper bound on the sum of the waits, if no server sends a hint
    max_wait_with_hints: float | None = None
    max_backoff: float | None = None  # these two leave out the waits at gates
    max_backoff_with_hints: float | None = None
    waits_at: tuple[str, ...] = ()  # the policy's own gates that can hold it back
    cycles: tuple[Cycle, ...] = ()
    warnings: tuple[Note, ...] = ()
    problems: tuple[str, ...] = ()  # why the check fails
    _trace: Callable[[], Trace] | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def ok(self) -> bool:
        return not self.problems

    def witness(self) -> Trace:
        """The times and events of the longest run found, or of a cycle. Play them with the lowest jitter."""
        if self._trace is None:
            raise ValueError(f"{self.name} has no witness: only one policy whose rules can all be analysed has one")
        return self._trace()

    def __str__(self) -> str:
        return as_text(self, self.name)


def as_data(report: Report) -> dict[str, Any]:
    """What `holdoff check --json` prints for one policy."""
    return {"ok": report.ok, **attrs.asdict(report, filter=lambda field, _: field.name not in ("name", "_trace"))}


def as_text(report: Report, title: str) -> str:
    lines = [
        *_details(report),
        *(cycle.text for cycle in report.cycles),
        *(f"warning: {note.text}" for note in report.warnings),
        *(f"error: {problem}" for problem in report.problems),
    ]
    return "\n".join([f"{printable(title)}: {_verdict(report)}", *(part for line in lines for part in wrap(line))])


def _verdict(report: Report) -> str:
    if report.max_attempts is not None:
        hedged = (
            "" if report.max_sends in (None, report.max_attempts) else f", or {report.max_sends:,} sends with hedges"
        )
        return f"ends within {counted(report.max_attempts, 'attempt')}{hedged}"
    if report.bounded is None:
        return "not known to end"
    declared = report.cycles and all(cycle.declared for cycle in report.cycles)
    return "can run for ever, as it declares" if declared else "can run for ever"


def _details(report: Report) -> Iterator[str]:
    if report.bounded and not report.exact and report.witness_attempts not in (None, report.max_attempts):
        yield f"That is an upper bound. The longest run found has {report.witness_attempts:,}."
    if report.max_backoff is not None and report.max_attempts != 1:
        hinted = "without limit" if report.max_backoff_with_hints is None else spell(report.max_backoff_with_hints)
        ending = "." if report.max_backoff_with_hints == report.max_backoff else f", or {hinted} on servers' hints."
        verb = "waits" if report.max_wait == report.max_backoff and not report.waits_at else "backs off for"
        yield f"It {verb} at most {spell(report.max_backoff)} in all{ending}"
        if not report.waits_at and report.max_wait not in (None, report.max_backoff):
            yield f"A call that the default budget holds back waits at most {spell(report.max_wait or 0)}."
    if gates := " and ".join(f"`{gate}`" for gate in report.waits_at):
        if report.max_wait is None:
            yield f"It can wait without limit at {gates}."
        else:
            yield f"With its waits at {gates}, it waits at most {spell(report.max_wait)}, which is its deadline."


def quoted(rules: Iterable[Rule]) -> str:
    return " and ".join(f"`{rule.name}`" for rule in rules)
