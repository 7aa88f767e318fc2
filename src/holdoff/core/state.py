"""All that a policy remembers about one key, and its JSON record."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import attrs

from holdoff.core import failure, values
from holdoff.core.decision import GIVE_UP, NOTHING, RETRY, Action, Decision
from holdoff.core.masking import masked

T = TypeVar("T")
Memory = int | tuple[float | str, ...] | None

VERSION = 1
MAX_RECORD_SIZE = 4 * 2**20


class StateError(ValueError):
    """A stored record is damaged, or was written by a newer holdoff."""


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class State:
    """One key's history. `State()` is a key to which nothing has happened."""

    counted: int = 0  # the last attempt whose end was counted
    started: int = 0  # the last attempt that was launched; once final, the last that may have been
    started_at: float | None = None  # when that was
    since: float | None = None  # the first event, from which deadlines run
    progress: tuple[int | None, float] | None = None  # an attempt and its first stamp, until a failure uses it up
    tallies: Mapping[str, int] = attrs.field(factory=dict, hash=False)  # lifetime failures by kind
    memory: Mapping[str, Memory] = attrs.field(factory=dict, hash=False)  # by rule
    decision: Decision = NOTHING  # the standing one

    @property
    def attempt(self) -> int:
        """The current attempt: the one that is running or due, or the last one if the work has ended."""
        return max(self.counted, self.started) if self.decision.final else self.counted + 1

    def to_json(self) -> str:
        import json  # slow to import, and in-process drivers never need it

        decision = {name: value for name, value in vars(self.decision).items() if value is not None}
        if self.decision.failure:
            # The step masks what it counts, but a failure may also come from an older record.
            decision["failure"] = failure.to_dict(self.decision.failure, masked)
        for rule, memory in self.memory.items():
            values.named(f"the memory of rule {rule}", _memory)(memory)  # never write what cannot be read
        record = {"version": VERSION, **vars(self), "decision": decision}
        return json.dumps(record, separators=(",", ":"), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "State":
        """Read a record. One that is damaged or too new raises `StateError`; it never starts from zero."""
        import json

        try:
            if len(text) > MAX_RECORD_SIZE:
                raise ValueError(f"it is larger than {MAX_RECORD_SIZE} bytes")
            record = _table(json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text))
            version = values.named("version", _count)(record.pop("version", None))
            if version == VERSION:
                return cls(**_read(record, _STATE_FIELDS, required=_STATE_FIELDS))
        except (ValueError, RecursionError) as error:
            raise StateError(f"damaged state record: {error}") from None
        cure = "upgrade holdoff to read it" if version > VERSION else "no holdoff wrote it"
        raise StateError(f"the state record has version {version}, not {VERSION}; {cure}")


def _read(data: object, fields: Mapping[str, Callable[[Any], Any]], required: Any) -> dict[str, Any]:
    table = _table(data)
    if missing := [name for name in required if name not in table]:
        raise ValueError(f"{missing[0]} is missing")
    if strange := [name for name in table if name not in fields]:
        raise ValueError(f"unknown field {values.shown(strange[0])}")
    return {name: values.named(name, fields[name])(value) for name, value in table.items()}


def _expect(what: str, holds: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"expected {what}, not {values.shown(value)}")
        return value

    return check


def _optional(read: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else read(value)


def _is_number(value: object) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < values.LARGEST)


_table = _expect("an object", lambda value: isinstance(value, dict))
_name = _expect("a name", lambda value: isinstance(value, str) and value.isprintable())
_time = _expect("a number", _is_number)
_amount = _expect("a number", lambda value: type(value) is int or _is_number(value))
_count = _expect("a count", lambda value: type(value) is int and value >= 0)


def _memory(value: object) -> Memory:
    if isinstance(value, list | tuple):
        return tuple(part if isinstance(part, str) else _time(part) for part in value)
    return None if value is None else int(_count(value))


def _progress(value: object) -> tuple[int | None, float]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError(f"expected an attempt and a time, not {values.shown(value)}")
    return _optional(_count)(value[0]), _time(value[1])


def _decision(value: object) -> Decision:
    action = Action(_table(value).get("action"))
    needs = {RETRY: ("failure", "kind", "delay", "retry_at"), GIVE_UP: ("rule",)}.get(action, ())
    return Decision(**_read(value, _DECISION_FIELDS, required=("attempts", *needs)))


_DECISION_FIELDS: dict[str, Callable[[Any], Any]] = {
    "action": Action,
    "failure": failure.from_dict,
    "kind": _name,
    "attempts": _count,
    "delay": _expect("a delay", lambda value: _is_number(value) and value >= 0),
    "retry_at": _time,
    "rule": _name,
    "count": _amount,
    "limit": _amount,
}
_STATE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "counted": _count,
    "started": _count,
    "started_at": _optional(_time),
    "since": _optional(_time),
    "progress": _optional(_progress),
    "tallies": lambda value: {kind: _count(tally) for kind, tally in _table(value).items()},
    "memory": lambda value: {rule: _memory(memory) for rule, memory in _table(value).items()},
    "decision": _decision,
}
