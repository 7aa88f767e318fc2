"""What any exception says, whoever raised it, and the small parts that readers share."""

import re
from typing import Any

from holdoff.core import pattern
from holdoff.core.failure import Body, Failure, as_read


def code_of(cls: type) -> str:
    return f"python:{pattern.class_code(cls)}"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def cause_of(error: BaseException) -> BaseException | None:
    """Its cause. An exception may be falsy, so compare the result with None."""
    cause = error.__cause__
    if cause is None:
        for argument in error.args:  # where requests keeps it
            if isinstance(argument, BaseException):
                return argument
        for kept in error.__dict__.copy().values():  # where Azure keeps it. Another thread may be adding a note.
            if isinstance(kept, Exception) and kept is not error:
                return kept
        return None
    # A time-out is raised from the cancellation that enforced it, which explains nothing.
    return cause if isinstance(cause, Exception) else None


def first_of(thing: Any, *names: str) -> Any:
    """The first of these attributes that it has, and that is not None."""
    for name in names:
        if (value := getattr(thing, name, None)) is not None:
            return value
    return None


def is_name(name: object) -> bool:
    """Whether what a server gave as a code looks like one, and so may be logged."""
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z][\w.:/-]{0,99}", name, re.ASCII))


def service_code(name: object, message: str = "", cause: Failure | None = None) -> Failure | None:
    """A service's own code for an error. None if it does not look like one."""
    return as_read(f"service:{name}", Body(message), cause=cause) if is_name(name) else None
