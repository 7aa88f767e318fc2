"""Checks on the fields of a stored record. Each returns the value, or raises a `ValueError` that says what is wrong."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar

from holdoff.core import values

T = TypeVar("T")
Fields = Mapping[str, Callable[[Any], Any]]
# Above the largest attempt number that an event takes, with room to count on, and yet the same as a float.
_LARGEST_COUNT = int(values.LARGEST) + 2**64


def read(data: object, fields: Fields, required: Collection[str]) -> dict[str, Any]:
    """The fields of freshly parsed JSON, checked and converted in place. A listing does this for every record."""
    given: dict[str, Any] = table(data)
    for field in required:
        if field not in given:
            raise ValueError(f"{field} is missing")
    for field, value in given.items():
        try:
            given[field] = fields[field](value)
        except ValueError as error:
            raise values.SettingError(field, str(error)) from None
        except KeyError:
            raise ValueError(f"unknown field {values.shown(field)}") from None
    return given


def expect(what: str, holds: Callable[[Any], bool]) -> Callable[[Any], Any]:
    return lambda value: value if holds(value) else _refuse(what, value)


def optional(check: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is None else check(value)


def table(value: Any) -> Any:
    return value if isinstance(value, dict) else _refuse("an object", value)


def array(value: Any) -> Any:
    return value if isinstance(value, list) else _refuse("a list", value)


def name(value: Any) -> Any:
    return value if isinstance(value, str) and value.isprintable() else _refuse("a name", value)


def time(value: Any) -> Any:
    return value if (type(value) is float and math.isfinite(value)) or _is_number(value) else _refuse("a number", value)


def count(value: Any) -> Any:
    return value if type(value) is int and 0 <= value <= _LARGEST_COUNT else _refuse("a count", value)


def _is_number(value: object) -> bool:
    return (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) <= values.LARGEST)


def _refuse(what: str, value: object) -> NoReturn:
    raise ValueError(f"expected {what}, not {values.shown(value)}")


amount = expect("a number", _is_number)
delay = expect("a delay", lambda value: _is_number(value) and value >= 0)
