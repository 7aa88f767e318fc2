"""Failure codes, `namespace:name`, and the one spelling of each."""

import re
import signal

from holdoff.core import values

# In the order of their numbers.
GRPC = (
    "OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS",
    "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED",
    "INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED",
)  # fmt: skip
# Linux's names and numbers, so that a policy for pods means the same on a laptop.
SIGNALS = (
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM",
    "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ", "VTALRM", "PROF",
    "WINCH", "IO", "PWR", "SYS",
)  # fmt: skip
# Failures that holdoff itself declares. They are transient unless a pattern of their namespace says otherwise.
OWN = frozenset({"timeout:attempt", "timeout:progress", "launch:gone", "result:rejected"})
NETWORK = ("refused", "unreachable", "lookup", "broken", "timeout", "certificate", "tls")
# What a server said. A `service:` code is its own name for the error, and follows the status as its cause.
ANSWERS = ("grpc", "http", "service", "sqlstate")
# Each is one sort of a broader code, which follows it as its cause.
NARROWED = frozenset({"pod:StorageLimitExceeded", "pod:ContainerLost", "pod:RegistryUnavailable", "pod:NodeError"})

_GRPC_SPELLINGS = {
    **{name.replace("_", ""): name for name in GRPC},
    **{str(number): name for number, name in enumerate(GRPC)},
    "CANCELED": "CANCELLED",
}
_CLOSED = ("grpc", "http", "exit", "signal", "timeout", "stream")
_OPEN = ("python", "pod", "actor", "launch", "gave_up")
# A misspelling of one of the last five gets only a warning, since a program may have its own namespace of that name.
NAMESPACES = frozenset({*_CLOSED, *_OPEN, "oversized", "result", "network", "service", "sqlstate"})


def parse(code: str) -> tuple[str, str]:
    """Split a code into its namespace and name. A name that its namespace does not have is a `ValueError`."""
    namespace, colon, name = code.partition(":")
    if not colon:
        if re.fullmatch(r"\s*[1-5](\d\d|xx)\s*", code, re.IGNORECASE):
            raise ValueError(f"unknown code {code!r}; did you mean 'http:{code.strip()}'?")
        if re.search(r"[a-z](Error|Exception)\s*$", code):
            raise ValueError(f"unknown code {values.shown(code)}; for a class, write 'python:' before it")
        namespace, name = "grpc", code
    namespace, name = values.fold(namespace), name.strip()
    if not re.fullmatch(r"\w+", namespace) or not name:
        raise ValueError(f"{values.shown(code)} is not a code like 'grpc:UNAVAILABLE' or 'http:503'")
    return namespace, name if name == "*" else _name_in(namespace, name)


def canonical(code: str) -> str:
    """The one spelling of a code: `grpc:UNAVAILABLE` for `grpc:14`. One that cannot be parsed stays as it is."""
    try:
        return ":".join(parse(code))
    except ValueError:
        return code


def refuse_misspelt(namespace: str, name: str) -> None:
    """Raise for a slip such as `grcp:UNAVAILABLE`, which would never match. Other new namespaces are allowed."""
    if namespace in _CLOSED + _OPEN:
        return
    close = values.nearest(namespace, _CLOSED, cutoff=0.75) or values.nearest(namespace, _OPEN, cutoff=0.8)
    try:
        meant = ":".join(parse(f"{close}:{name}")) if close else None
    except ValueError:
        return
    if meant:
        raise ValueError(f"unknown namespace {namespace!r}; did you mean {meant!r}?")


def _name_in(namespace: str, name: str) -> str:
    match namespace:
        case "grpc":
            if known := _GRPC_SPELLINGS.get(re.sub("[-_ ]", "", name.upper())):
                return known
            raise ValueError(values.unknown("gRPC code", name, GRPC))
        case "http":
            if re.fullmatch(r"[1-9]([0-9]{2}|xx)", name.lower()):
                return name.lower()
            raise ValueError(f"unknown HTTP status {values.shown(name)}; write one like http:503 or http:5xx")
        case "exit":
            if re.fullmatch(r"[0-9]{1,10}", name):
                return str(int(name))
            raise ValueError(f"unknown exit status {values.shown(name)}; write a number, like exit:3")
        case "signal":
            return _signal_name(name)
        case "timeout" | "stream":
            valid = ("attempt", "progress") if namespace == "timeout" else ("ended",)
            if name.lower() not in valid:
                raise ValueError(values.unknown(f"{namespace} code", name, valid))
            return name.lower()
    return name


def _signal_name(name: str) -> str:
    if re.fullmatch(r"[1-9][0-9]{0,2}", name):
        return SIGNALS[int(name) - 1] if int(name) <= len(SIGNALS) else name
    bare = name.upper().removeprefix("SIG")
    if bare in SIGNALS or f"SIG{bare}" in signal.Signals.__members__:
        return bare
    raise ValueError(values.unknown("signal", name, SIGNALS))
