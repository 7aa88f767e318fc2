"""Checks on the fields of a stored record. Each returns the value, or raises a `ValueError` that says what is wrong."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from holdoff.core import values

T = TypeVar("T")
Fields = Mapping[str, Callable[[Any], Any]]


def read(data: object, fields: Fields, required: Collection[str]) -> dict[str, Any]:
    given = table(data)
    for name in required:
        if name not in given:
            raise ValueError(f"{name} is missing")
    if not given.keys() <= fields.keys():
        raise ValueError(f"unknown field {values.shown(next(name for name in given if name not in fields))}")
    checked = {}
    try:  # not `values.named` for each field, since a listing reads every record of a store
        for name, value in given.items():
            checked[name] = fields[name](value)
    except ValueError as error:
        raise values.SettingError(name, str(error)) from None
    return checked


def expect(what: str, holds: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"expected {what}, not {values.shown(value)}")
        return value

    return check


def optional(check: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else check(value)


def time(value: Any) -> Any:
    if (type(value) is float and math.isfinite(value)) or _is_number(value):
        return value
    raise ValueError(f"expected a number, not {values.shown(value)}")


def count(value: Any) -> Any:
    if type(value) is int and value >= 0:
        return value
    raise ValueError(f"expected a count, not {values.shown(value)}")


def _is_number(value: object) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < values.LARGEST)


table = expect("an object", lambda value: isinstance(value, dict))
array = expect("a list", lambda value: isinstance(value, list))
name = expect("a name", lambda value: isinstance(value, str) and value.isprintable())
amount = expect("a number", lambda value: type(value) is int or _is_number(value))
delay = expect("a delay", lambda value: _is_number(value) and value >= 0)
