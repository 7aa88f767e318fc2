"""What the JSON body of an HTTP error says: the service's own code, and how long to wait.

Most services put these in an object called `error`, and Kubernetes in one of the kind `Status`. Nothing else is
read, since a code is logged, and a field of any other body may only echo the request.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from holdoff.readers.plain import is_name

Said = Mapping[str, Any]


def error_in(body: object) -> Said:
    """The object that describes the error, or an empty one. The body may have been parsed already."""
    if body and isinstance(body, bytes | str):
        try:
            body = json.loads(body)
        except (ValueError, RecursionError):
            return {}
    for whole in _objects(body):  # Google's streaming methods answer with a list
        return whole if whole.get("kind") == "Status" else next(_objects(whole.get("error")), {})
    return {}


def code_in(said: Said) -> str | None:
    """The finest of its codes. Some servers put the status in `code`, which then says nothing new."""
    if said.get("kind") == "Status":
        names = [said.get("reason")]
    else:
        reasons = (part.get("reason") for key in ("details", "errors") for part in _objects(said.get(key)))
        names = [*reasons, said.get("code"), said.get("type"), said.get("status")]
    return next(filter(is_name, names), None)


def wait_in(said: Said) -> float | None:
    """The seconds in Google's `RetryInfo`, or in Kubernetes's `retryAfterSeconds`."""
    for detail in _objects(said.get("details")):
        if isinstance(delay := detail.get("retryDelay"), str) and re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?s", delay):
            return float(delay[:-1])
        if type(seconds := detail.get("retryAfterSeconds")) is int and 0 < seconds < 2**31:
            return float(seconds)
    return None


def _objects(value: object) -> Iterator[Said]:
    """The value if it is an object, or the objects in it if it is a list."""
    return (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Mapping))
