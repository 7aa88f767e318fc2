"""List the work in a reconciler's store: what is retrying, since when, why, and when it is next tried.

The exit status is 1 if the key does not exist, or if a stored record is damaged.

Examples:

  holdoff status jobs.db --failing
  holdoff status postgresql://app@db/jobs nightly-export
  holdoff status tasks.holdoff.example.com -n batch --json
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import AsyncIterator

from holdoff import clock
from holdoff.analysis import status, words
from holdoff.cli.stores.opening import FINDING, add_optional_keys, add_store_arguments, with_store
from holdoff.cli.stores.view import Listed, View
from holdoff.cli.table import Lines, Table
from holdoff.core.state import State, StateError
from holdoff.core.values import spell
from holdoff.drivers.reconciler.records import failing_since


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add_optional_keys(parser, "key", metavar="[KEY]", help="show only the work with this key")
    parser.add_argument(
        "--failing", action="store_true", help="show only work that is failing, stuck, given up or damaged"
    )


def run(args: argparse.Namespace) -> int:
    return with_store(args, _show)


async def _show(view: View, args: argparse.Namespace) -> int:
    table = Table("KEY", "PHASE", "FAILURES", "FAILING FOR", "RETRIES LEFT", "NEXT TRY", "WHY")
    lines, phases = Lines(), Counter[str]()
    async for key, record, stuck in view.records() if args.key is None else _only(view, args.key):
        now, phase = clock.current.utc(), status.phase_of(record)
        phases[phase] += 1
        if args.failing and not (stuck or status.is_failing(record, now)):
            continue
        if args.json:
            lines.add(json.dumps(status.to_dict(key, record, now, stuck)))
        elif isinstance(record, StateError):
            table.add(view.short(key), phase, "-", "-", "-", "-", str(record))
        else:
            table.add(view.short(key), phase, *_cells(record, phase, now), _joined(stuck, _why(record, now)))
    table.flush()
    lines.flush()
    if args.key is None and not args.json:
        counts = ", ".join(f"{phases[phase]:,} {phase}" for phase in status.PHASES if phases[phase])
        print(words.counted(phases.total(), "key") + (f": {counts}" if counts else ""))
    return FINDING if phases["damaged"] else 0


async def _only(view: View, typed: str) -> AsyncIterator[Listed]:
    yield await view.find(typed)


def _cells(state: State, phase: str, now: float) -> tuple[str, ...]:
    since, retry_at = failing_since(state, now), state.decision.retry_at
    next_try = "due" if phase == "new" else "-"
    if phase == "waiting" and retry_at is not None:
        next_try = f"in {_span(retry_at - now)}" if retry_at > now else f"due {_span(now - retry_at)} ago"
    failing_for = "-" if since is None else _span(now - since)
    return str(state.decision.attempts), failing_for, _left(state, now), next_try


def _left(state: State, now: float) -> str:
    if state.decision.final or state.since is None:
        return "-"
    if (history := state.history) is None or history.policy is None:
        return "unknown"
    limits = []
    if history.retries_left is not None:
        limits.append(f"{history.retries_left} ({history.nearest_rule})")
    if history.deadline_at is not None:
        limits.append(f"for {_span(history.deadline_at - now)}")
    return ", ".join(limits) or "no limit"


def _why(state: State, now: float) -> str:
    decision = state.decision
    cause = f"{decision.kind}: {decision.failure}" if decision.failure else ""
    if decision.rule is None:
        return cause
    ended_at = status.ended_at(state)
    when = "" if ended_at is None else f"{_span(now - ended_at)} ago"
    if decision.rule == "aborted":
        return ": ".join(filter(None, [when, status.abort_reason(state)]))
    return _joined(f"by rule {decision.rule} {when}".rstrip(), cause)


def _joined(first: str | None, second: str) -> str:
    return f"{first}; {second}" if first and second else first or second


def _span(seconds: float) -> str:
    return spell(max(0, math.floor(seconds + 0.5)))
