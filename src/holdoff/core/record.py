"""Checks on the fields of a stored record. Each returns the value, or raises a `ValueError` that says what is wrong."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from holdoff.core import values

T = TypeVar("T")
Fields = Mapping[str, Callable[[Any], Any]]


def read(data: object, fields: Fields, required: Collection[str]) -> dict[str, Any]:
    given = table(data)
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"{missing[0]} is missing")
    if strange := [name for name in given if name not in fields]:
        raise ValueError(f"unknown field {values.shown(strange[0])}")
    return {name: values.named(name, fields[name])(value) for name, value in given.items()}


def expect(what: str, holds: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"expected {what}, not {values.shown(value)}")
        return value

    return check


def optional(check: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else check(value)


def _is_number(value: object) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < values.LARGEST)


table = expect("an object", lambda value: isinstance(value, dict))
array = expect("a list", lambda value: isinstance(value, list))
name = expect("a name", lambda value: isinstance(value, str) and value.isprintable())
time = expect("a number", _is_number)
amount = expect("a number", lambda value: type(value) is int or _is_number(value))
count = expect("a count", lambda value: type(value) is int and value >= 0)
delay = expect("a delay", lambda value: _is_number(value) and value >= 0)
