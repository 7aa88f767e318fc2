"""How large a configuration may be. These limits bound the time and memory that loading one takes."""

import itertools
import re
from collections.abc import Mapping

MAX_BYTES = 2**20  # of a file, or of the variables together
MAX_DEPTH = 16  # of tables and lists inside one another
MAX_EXTENDS = 32
MAX_POLICIES = 5000
MAX_NAMED_GATES = 1000  # in each section
MAX_VARIABLES = 1000
MAX_PARTS = 200  # the rules, gates and custom kinds of one policy
MAX_VALUES = 100_000  # with each policy written out in full
_CHARACTERS_IN_A_VALUE = 20

TOO_DEEP = f"is nested too deeply; the limit is {MAX_DEPTH} levels"
TOO_MANY_VALUES = f"holds more than {MAX_VALUES:,} values"

# Text and comments, in which a dot or a bracket means nothing, or else one mark. No part of it can backtrack.
_TOML_TOKEN = re.compile(
    r"""
      "{3} [^"\\]* (?: (?: \\. | "(?!"") ) [^"\\]* )* "{0,5}
    | '{3} [^']* (?: '(?!'') [^']* )* '{0,5}
    | " [^"\\\n]* (?: \\. [^"\\\n]* )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    | (?P<mark> [.,=\[\]{}\n] )
    """,
    re.VERBOSE | re.DOTALL,
)


def line_too_deep(toml: str) -> int | None:
    """The first line with too many parts in a key, or too many open brackets.

    This is found before parsing, since the parser's time and memory grow with the square of a key's length.
    """
    parts, brackets = 1, 0
    for token in _TOML_TOKEN.finditer(toml):
        if mark := token["mark"]:
            parts = parts + 1 if mark == "." else 1
            brackets += (mark in "[{") - (mark in "]}")
            if parts > MAX_DEPTH or brackets > MAX_DEPTH:
                return toml.count("\n", 0, token.start()) + 1
    return None


def count_values(document: object) -> int:
    """How many values a document holds, where long text counts as several. Past a limit, this raises `ValueError`.

    A table or list counts each time that it appears.
    """
    count = 1
    waiting: list[tuple[object, tuple[int, ...]]] = [(document, ())]  # each with the ids of what it is inside
    while waiting:
        value, outer = waiting.pop()
        if isinstance(value, str):
            count += len(value) // _CHARACTERS_IN_A_VALUE
        elif isinstance(value, Mapping | list | tuple):
            if id(value) in outer:
                raise ValueError("contains itself")
            if len(outer) >= MAX_DEPTH:
                raise ValueError(TOO_DEEP)
            count += len(value)
            if count <= MAX_VALUES:
                inside = (*value, *value.values()) if isinstance(value, Mapping) else value
                waiting += zip(inside, itertools.repeat((*outer, id(value))))
        if count > MAX_VALUES:
            raise ValueError(TOO_MANY_VALUES)
    return count
