"""Codes that no reader gives. A program may raise them itself, so they are warned of and not refused."""

import re

from holdoff.core import codes, values
from holdoff.readers.registry import declared_namespaces


def why_unread(namespace: str, name: str) -> str | None:
    """Why no reader gives this code, or any that this pattern covers. None if one may."""
    if namespace == "network" and name != "*" and values.fold(name) not in codes.NETWORK:
        return f"the network's codes are {', '.join(codes.NETWORK)}"
    if namespace == "sqlstate" and name != "*" and not re.fullmatch(r"[0-9A-Za-z]{5}", name):
        return "a SQLSTATE has five characters, as in sqlstate:40001 or sqlstate:08xxx"
    if namespace == "*" or namespace in codes.NAMESPACES or namespace in (declared := declared_namespaces()):
        return None
    close = values.nearest(namespace, {*codes.NAMESPACES, *declared}, cutoff=0.75)
    return f"no reader gives {namespace}: codes" + (f", though one gives {close}:" if close else "")
