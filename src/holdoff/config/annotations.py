"""Reading a plug-in's setting by its annotation, when it has no converter. A variable is always text."""

import datetime
import enum
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, Literal

import attrs

from holdoff.core import values

Parser = Callable[[Any], Any]

_LISTS: dict[Any, Parser] = {
    **{sort: sort for sort in (list, tuple, set, frozenset)},
    Sequence: tuple,
    Collection: tuple,
    Set: frozenset,
}


def type_of(cls: type, field: "attrs.Attribute[Any]") -> Any:
    """A field's type, without `| None`. It is `Any` if the annotation is text that cannot be resolved."""
    owner = next((base for base in cls.__mro__ if _declares(base, field.name)), cls)
    # One field at a time, since another's type may have been imported only for a type checker.
    holder = types.SimpleNamespace(__annotations__={"field": field.type or Any})
    try:
        hint = typing.get_type_hints(holder, vars(sys.modules[owner.__module__]), dict(vars(owner)))["field"]
    except Exception:
        return Any
    options = [option for option in _options(hint) if option is not types.NoneType]
    return options[0] if len(options) == 1 else hint


def takes_list(hint: Any) -> bool:
    return any((typing.get_origin(option) or option) in _LISTS for option in _options(hint))


def takes_table(hint: Any) -> bool:
    return (typing.get_origin(hint) or hint) in (dict, Mapping)


def choices(hint: Any) -> dict[str, Any] | None:
    """For a `Literal` or an `Enum`: what may be written, and what each means."""
    if typing.get_origin(hint) is Literal:
        return {str(option): option for option in typing.get_args(hint)}
    if isinstance(hint, enum.EnumType):
        members: list[enum.Enum] = list(hint)
        return {spell_member(member): member for member in members}
    return None


def spell_member(member: enum.Enum) -> str:
    return member.value if isinstance(member.value, str) else member.name.lower()


def parser_for(hint: Any) -> Parser | None:
    """The function that reads a value of this type, or None for a type that is not known here."""
    if options := choices(hint):
        folded = {values.fold(word): option for word, option in options.items()}
        return lambda value: folded[values.choice(str(value), folded)]
    if collect := _LISTS.get(typing.get_origin(hint) or hint):
        items = set(typing.get_args(hint)) - {...}
        parse = (parser_for(items.pop()) if len(items) == 1 else None) or (lambda item: item)
        return lambda value: collect(map(parse, values.listed(value)))
    return _PARSERS.get(hint)


def integer(value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?\d{1,100}\s*", value):
        return int(value)
    return value if type(value) is int else values.count(value)


def real(value: Any) -> float:
    """A number of either sign, or a duration in seconds."""
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    try:
        return values.duration(value)
    except ValueError:
        raise ValueError(f"{values.shown(value)} is not a number, or a duration such as 250ms") from None


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{values.shown(value)} is not text; put it in quotes")
    return value


def interval(value: Any) -> datetime.timedelta:
    try:
        return datetime.timedelta(seconds=values.duration(value))
    except OverflowError:
        raise ValueError(f"{values.shown(value)} is too large") from None


def _iso(sort: Any, example: str) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return value if type(value) is sort else sort.fromisoformat(value.strip())
        except (AttributeError, ValueError):
            raise ValueError(f"{values.shown(value)} is not a {sort.__name__} such as {example}") from None

    return parse


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _declares(cls: type, name: str) -> bool:
    return any(field.name == name and not field.inherited for field in vars(cls).get("__attrs_attrs__", ()))


_PARSERS: dict[Any, Parser] = {
    bool: values.flag,
    int: integer,
    float: real,
    str: text,
    Path: lambda value: Path(text(value)),
    datetime.timedelta: interval,
    datetime.time: _iso(datetime.time, "02:30"),
    datetime.date: _iso(datetime.date, "2027-01-31"),
    datetime.datetime: _iso(datetime.datetime, "2027-01-31T02:30Z"),
}
