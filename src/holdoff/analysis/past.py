"""A key's history as a trace, which any policy can replay."""

from collections.abc import Iterator
from typing import Any

from holdoff.core import codes, failure
from holdoff.core.history import HistoryEntry
from holdoff.core.state import State

Line = dict[str, Any]


def entries_of(state: State) -> tuple[HistoryEntry, ...]:
    return state.history.entries if state.history else ()


def is_live(state: State) -> bool:
    return not state.decision.final and state.started >= state.attempt


def is_partial(state: State) -> bool:
    """Whether earlier entries were dropped, or something happened while no history was kept."""
    entries = entries_of(state)
    if not entries:
        return state.attempt > 1 or state.decision.attempts > 0 or state.decision.final
    if (state.history and state.history.dropped) or entries[0].attempt > 1 or entries[0].event == "revived":
        return True
    failures = 0
    for entry in entries:
        failures = 0 if entry.event == "revived" else failures + (entry.times if entry.failure else 0)
    return failures < state.decision.attempts


def trace_of(state: State) -> Iterator[Line]:
    mark = {"partial": True} if is_partial(state) else {}
    for line in _lines(state):
        yield {name: value for name, value in line.items() if value is not None} | mark
        mark = {}


def _lines(state: State) -> Iterator[Line]:
    for entry in entries_of(state):
        yield from _beginning(entry.attempt, entry.started_at, entry.progress_at)
        yield from _ending(entry)
    if is_live(state):
        yield from _beginning(state.attempt, state.started_at, state.progress and state.progress[1])


def _beginning(attempt: int, started_at: float | None, progress_at: float | None) -> Iterator[Line]:
    for event, at in (("started", started_at), ("progress", progress_at)):
        if at is not None:
            yield {"at": at, "event": event, "attempt": attempt}


def _ending(entry: HistoryEntry) -> Iterator[Line]:
    decided = {"kind": entry.kind, "delay": entry.delay, "rule": entry.rule, "reason": entry.reason}
    if entry.failure is None:
        attempt = entry.attempt if entry.event == "succeeded" else None
        yield {"at": entry.at, "event": entry.event, "attempt": attempt, **decided}
        return
    # A failure that this policy took for a success is written as a failure, since another policy may not.
    # A failed launch uses up no attempt number.
    line = {"event": "failed", "attempt": None if entry.started_at is None else entry.attempt}
    facts = failure.to_dict(entry.failure)
    if not all(_is_canonical(link.code) for link in entry.failure.chain()):
        facts["verbatim"] = True
    first_at = entry.at if entry.first_at is None else entry.first_at
    for n in range(entry.times - 1):  # only the times of the first and the last are kept
        at = first_at + (entry.at - first_at) * n / (entry.times - 1)
        yield {"at": at, **line, **facts, "kind": entry.kind, "estimated": True if n else None}
    yield {"at": entry.at, **line, **facts, **decided}


def _is_canonical(code: str) -> bool:
    try:
        return ":".join(codes.parse(code)) == code
    except ValueError:
        return False
