"""Rules and gates from entries. A part's attrs fields are its settings, so there is no second list of them."""

import typing
from collections.abc import Iterable
from typing import Any

import attrs

from holdoff.config.entries import Entry
from holdoff.core import values
from holdoff.core.rule import Rule
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.bucket import TokenBucket
from holdoff.gates.budget import GrpcBudget, RetryBudget
from holdoff.gates.concurrency import ConcurrencyLimit
from holdoff.gates.shared.bucket import SharedTokenBucket
from holdoff.gates.shared.budgets import SharedGrpcBudget, SharedRetryBudget
from holdoff.gates.shared.gate import SharedGate
from holdoff.rules.built_in import BUILT_IN

BACKENDS = ("holdoff", "aiolimiter")
# By role. A table gives the first class that has all of its keys.
GATES: dict[str, tuple[type[Any], ...]] = {
    "limiter": (TokenBucket, SharedTokenBucket),
    "budget": (RetryBudget, GrpcBudget, SharedRetryBudget, SharedGrpcBudget),
    "breaker": (CircuitBreaker,),
    "concurrency": (ConcurrencyLimit,),
}


@attrs.frozen
class Part:
    """A rule or a gate, with the entry behind each setting that was given. `value` is None if it is turned off."""

    value: Any
    entries: dict[str, Entry]


def fields_of(cls: type[Any]) -> "dict[str, attrs.Attribute[Any]]":
    """The settings of a rule or gate. The first is its shorthand."""
    fields = sorted(attrs.fields(cls), key=lambda field: field.kw_only)
    return {field.alias: field for field in fields if field.init and field.name != "name"}


def parser_of(field: "attrs.Attribute[Any]") -> Any:
    """The function that reads a setting, which tells tools what sort of value it is. None if there is none."""
    return field.metadata.get("parse") or field.converter


def rule_type(entry: Entry) -> type[Rule]:
    name = values.fold(entry.parse(values.name))
    if name in BUILT_IN:
        return BUILT_IN[name]
    from importlib.metadata import entry_points

    plugins = {values.fold(point.name): point for point in entry_points(group="holdoff.rules")}
    if name not in plugins:
        entry.refuse(values.unknown("rule type", entry.value, [*BUILT_IN, *plugins]))
    try:
        cls = plugins[name].load()
    except Exception as error:
        entry.refuse(f"the rule type {name!r} failed to load from {plugins[name].value}: {error!r}")
    if not (isinstance(cls, type) and issubclass(cls, Rule)):
        entry.refuse(f"{plugins[name].value} is not a subclass of holdoff.Rule")
    return cls


def build_rule(name: str, cls: type[Rule], layers: list[Entry]) -> Part:
    given = _settings(layers, list(fields_of(cls)), extra=("type",))
    if cls.paces and (off := next((entry for _, entry in given if entry.is_unlimited), None)):
        off.refuse('only a limit can be "unlimited"; 0 turns waiting off')
    return _build(cls, name, given, layers[-1])


def build_gate(role: str, name: str, layers: list[Entry], policy: str = "") -> Part:
    """An inline table has no `name`, and belongs to `policy`."""
    keys = list(dict.fromkeys(key for cls in GATES[role] for key in fields_of(cls)))
    given = _settings(layers, keys, extra=("backend",) if role == "limiter" else ())
    used = {key for key, _ in given} - {"backend"}
    cls = next((cls for cls in GATES[role] if used <= fields_of(cls).keys()), None)
    if cls is None:
        layers[-1].refuse(f"the keys {', '.join(sorted(used))} belong to different sorts of {role}")
    defaults = {}
    if issubclass(cls, SharedGate) and "url" not in used:
        cls = _in_process(role, cls, given)
    elif issubclass(cls, SharedGate) and policy:
        defaults["key"] = f"policy:{values.fold(policy)}"  # no gate's name has a colon
    part = _build(cls, name, given, layers[-1], **defaults)
    backends = [entry.parse(lambda value: values.choice(value, BACKENDS)) for key, entry in given if key == "backend"]
    if backends[-1:] != ["aiolimiter"] or part.value is None:
        return part
    if cls is not TokenBucket:
        part.entries["backend"].refuse("aiolimiter works within one process, so it takes only rate and burst")
    from aiolimiter import AsyncLimiter

    return Part(AsyncLimiter(part.value.burst, part.value.burst / part.value.rate), part.entries)


def _in_process(role: str, shared: type[Any], given: list[tuple[str, Entry]]) -> type[Any]:
    """The class for a table that is ready to share, but has no url. That often comes from a variable."""
    fields = fields_of(shared)
    for key, entry in given:
        if key in fields and fields[key].kw_only:
            _argument(fields[key], entry)
    return next(cls for cls in GATES[role] if fields_of(cls).keys() <= fields.keys())


def _settings(layers: Iterable[Entry], keys: list[str], extra: tuple[str, ...]) -> list[tuple[str, Entry]]:
    """Each key that the layers set, weakest first. A bare value is shorthand for the first key."""
    given = []
    for layer in layers:
        if layer.is_table:
            given += [(child.known_key([*keys, *extra]), child) for child in layer.children()]
        else:
            given.append((keys[0], layer))
    return given


def _build(cls: type[Any], name: str, given: list[tuple[str, Entry]], table: Entry, **arguments: Any) -> Part:
    fields, entries = fields_of(cls), dict(given)
    first = next(iter(fields))
    for key, entry in given:  # overridden ones too: a mistake must not lie hidden until a variable is unset
        if key in fields and not (key == first and entry.is_unlimited):
            arguments[key] = _argument(fields[key], entry)
    if first in entries and entries[first].is_unlimited:
        return Part(None, entries)
    if missing := [key for key, field in fields.items() if field.default is attrs.NOTHING and key not in arguments]:
        table.refuse(f"needs {' and '.join(missing)}")
    with table.blamed():
        try:
            return Part(cls(**arguments, name=name), entries)
        except values.SettingError as error:
            entries.get(error.setting, table).refuse(error.problem if error.setting in entries else str(error))
        except ModuleNotFoundError as error:  # an extra; a reload must survive that too
            table.refuse(str(error))


def _argument(field: "attrs.Attribute[Any]", entry: Entry) -> Any:
    """The value to construct with. It is parsed here too, so that an error names the entry."""
    if any(
        typing.get_origin(option) in (tuple, frozenset, list) for option in (field.type, *typing.get_args(field.type))
    ):
        entry = entry.as_list()
    if parse := field.metadata.get("parse"):
        entry.parse(parse)
    elif field.converter is None and field.type in _PLAIN and isinstance(entry.value, str):
        return entry.parse(_PLAIN[field.type])  # a plug-in's bare field: a variable is always text
    return entry.parse(lambda value: value)


_PLAIN: dict[Any, Any] = {int: values.count, float: values.duration, bool: values.flag}
