"""Traces: histories of events as JSON Lines."""

import functools
import io
import json
import math
import re
import warnings
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import attrs

from holdoff.config.characters import odd_character
from holdoff.core import codes, failure, values
from holdoff.core.events import Aborted, Event, Failed, Progress, Started, Succeeded

MAX_LINE = 2**20
_FAILURE_FIELDS = ("code", "message", "where", "place", "retry_after", "no_retry", "ran_for", "cause", "verbatim")
_FIELDS = frozenset({"at", "event", "attempt", "partial", *_FAILURE_FIELDS})
_ARRAY = re.compile(r"\s*\[\s*($|[{\]])")


@attrs.frozen
class Revived:
    """Someone undid a give-up. It is no event of the step."""

    attempt: None = None


@attrs.frozen
class Expired:
    """A deadline passed while the key waited. Whether another policy's has passed too depends on that policy."""

    attempt: None = None


Traced = Event | Revived | Expired
EVENTS: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (Started, Progress, Failed, Succeeded, Aborted, Revived, Expired)
}


def read_trace(file: io.BufferedReader, name: str) -> Iterator[tuple[float, Traced]]:
    """Each event with its time, in constant memory. A bad line raises `ValueError` with its number."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    lines = io.TextIOWrapper(file, encoding, errors="surrogateescape" if "8" in encoding else "replace")
    is_first = True
    for number, line in enumerate(iter(lambda: lines.readline(MAX_LINE + 1), ""), 1):
        try:
            if is_first and _ARRAY.match(line):  # before the length, since a whole array is often on one line
                raise ValueError(
                    "this is one JSON array, but a trace has one object on each line; jq -c '.[]' converts it"
                )
            if len(line) > MAX_LINE:
                raise ValueError(f"longer than {MAX_LINE} characters")
            if line := line.strip().lstrip("\ufeff"):  # files joined by `cat` have a mark on later lines too
                is_first = False
                yield parse_event(_parse_json(line))
        except (ValueError, RecursionError) as error:
            problem = "nested too deeply" if isinstance(error, RecursionError) else error
            raise ValueError(f"{name}, line {number}: {problem}") from None
    if is_first:
        warnings.warn(f"{name} has no events", stacklevel=1)


def parse_event(record: Any) -> tuple[float, Traced]:
    if not isinstance(record, dict):
        raise ValueError('expected one object on each line, such as {"at": 0, "event": "started"}')
    for key in ("at", "event"):
        if record.get(key) is None:
            raise ValueError(f'has no "{key}"')
    if not _FIELDS.issuperset(record):
        for key in record.keys() - _FIELDS:
            _warn_if_misspelt(key)
    at, cls = _time(record["at"]), EVENTS.get(values.fold(str(record["event"])))
    if cls is None:
        raise ValueError(values.unknown("event", record["event"], EVENTS))
    if record.get("partial") is True:
        warnings.warn("the trace is partial, so the policy may count fewer failures than there were", stacklevel=1)
    if cls in (Revived, Expired):
        return at, cls()
    if cls is not Failed:
        return at, cls(record.get("attempt"))
    link: Any = None if record.get("verbatim") is True else record
    while isinstance(link, dict) and isinstance(link.get("code"), str):
        link["code"] = ":".join(codes.parse(link["code"]))
        link = link.get("cause")
    return at, Failed(failure.from_dict(record), record.get("attempt"))


def format_event(at: float, event: Event) -> str:
    """One line of a trace."""
    record: dict[str, Any] = {"at": at, "event": type(event).__name__.lower()}
    if event.attempt is not None:
        record["attempt"] = event.attempt
    return json.dumps(record | (failure.to_dict(event.failure) if isinstance(event, Failed) else {}))


@functools.lru_cache(maxsize=256)  # once for each key
def _warn_if_misspelt(key: str) -> None:
    if meant := values.nearest(key, _FIELDS, cutoff=0.85):
        warnings.warn(f"the field {key!r} is ignored; did you mean {meant!r}?", stacklevel=1)


def _parse_json(line: str) -> Any:
    try:
        line.encode()
        return _decode(line)
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 or UTF-16 text") from None
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"{problem}: {cause}" if (cause := _cause(line, error)) else problem) from None


def _cause(line: str, error: json.JSONDecodeError) -> str | None:
    """The likely reason, for the ways in which people save events that are not JSON Lines."""
    if odd := odd_character(line, error.pos):
        return odd
    if error.pos == len(line):
        return "the line ends inside an object; if objects are spread over lines, jq -c . joins each"
    if error.msg == "Extra data" and line[error.pos] in ",{":
        return "a trace has one object on each line, with no commas between them"
    if line[error.pos] == "'":
        return "JSON needs double quotes"
    return None if line.startswith("{") else 'each line must be an object, such as {"at": 0, "event": "started"}'


_decode = json.JSONDecoder(object_pairs_hook=lambda pairs: {values.fold(key): value for key, value in pairs}).decode


def _time(value: Any) -> float:
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (ValueError, TypeError, OverflowError):
        seconds = _rfc3339(value)
    if not abs(seconds) <= values.LARGEST:
        raise ValueError(f"at: {values.shown(value)} is neither seconds nor a time like 2026-01-31T12:00:00Z")
    return seconds


def _rfc3339(value: Any) -> float:
    try:
        moment = datetime.fromisoformat(str(value).strip().upper())
    except ValueError:
        return math.nan
    if moment.tzinfo is None:
        raise ValueError(f"at: {values.shown(value)} has no time zone; add Z or an offset")
    return moment.timestamp()
