"""What any exception says, whoever raised it, and the small parts that readers share."""

import re
from typing import Any

from holdoff.core import network, pattern
from holdoff.core.failure import Failure, Origin, as_read


def code_of(cls: type) -> str:
    return f"python:{pattern.class_code(cls)}"


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def cause_of(error: BaseException) -> tuple[BaseException, ...]:
    """Its cause, or none. A tuple, because an exception may be falsy."""
    cause = error.__cause__
    if cause is None:
        for argument in error.args:  # where requests keeps it
            if isinstance(argument, BaseException):
                return (argument,)
        return ()
    # A time-out is raised from the cancellation that enforced it, which explains nothing.
    return (cause,) if isinstance(cause, Exception) else ()


def deepest_first(error: BaseException, stop_at: set[int]) -> list[BaseException]:
    """The error and its causes. `stop_at` has the ids of errors that are being read already."""
    chain = [error]
    if cause := cause_of(error):
        seen = {id(error), *stop_at}
        while cause and id(cause[0]) not in seen:
            seen.add(id(cause[0]))
            chain += cause
            cause = cause_of(cause[0])
        chain.reverse()
    return chain


def first_of(thing: Any, *names: str) -> Any:
    """The first of these attributes that it has, and that is not None."""
    for name in names:
        if (value := getattr(thing, name, None)) is not None:
            return value
    return None


def service_code(name: object, message: str = "") -> Failure | None:
    """A service's own code for an error. The server chose it, so it is taken only if it looks like a name."""
    is_name = isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w.:/-]{0,99}", name, re.ASCII)
    return as_read(f"service:{name}", message) if is_name else None


def read_hidden_fault(error: BaseException, hidden: object) -> Failure | None:
    """The network's fault, for a client that raises an error of its own and does not name `hidden` as the cause."""
    if not isinstance(hidden, BaseException):
        return None
    chain = None
    for link in deepest_first(hidden, {id(error)}):
        chain = as_read(code_of(type(link)), text_of(link), Origin(pattern.class_names(type(link))), chain)
    fault = chain and network.fault_in(chain)
    return as_read(fault.failure.code, text_of(error)) if fault else None
