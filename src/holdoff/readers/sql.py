"""Errors of psycopg, psycopg2 and asyncpg, by their SQLSTATE, also under SQLAlchemy."""

import re
from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.plain import first_of, text_of

# The system gives the same reasons for an open connection, so libpq must also say that it was connecting.
_CONNECTING = r"(?s)\A(connection (to server|failed|is bad)|could not connect to server).*"
# libpq gives no SQLSTATE while it connects, or when the connection is lost, where asyncpg has one or an OSError.
# It tells of every address that it tried, so the first of these that occurs decides.
_WITHOUT_STATE = {
    "sqlstate:57P03": r"FATAL:\s+the database system is",
    "sqlstate:53300": r"FATAL:\s+(sorry, too many clients|too many connections|remaining connection slots)",
    # A server was reached, and it refused, whatever became of the others. Two spaces follow a severity in any language.
    None: r"failed: (\S+:  |fe_sendauth)",
    "network:tls": r"server does not support SSL",
    "network:broken": r"closed the connection unexpectedly|connection (has been closed|is lost)|SSL SYSCALL|"
    r"could not (receive|send) data",
    "network:certificate": r"certificate verify failed|server certificate for",
    "network:lookup": r"could not translate host name|failed to resolve host",
    "network:refused": _CONNECTING + r"Connection refused",
    "network:unreachable": _CONNECTING + r"(No route to host|Network is unreachable)",
    "network:timeout": r"timeout expired|Connection timed out",
}


def read_driver_error(error: Any) -> Failure | None:
    if text_of(error) == "connection already closed" and hasattr(error.__context__, "pgcode"):
        error = error.__context__  # psycopg2's `with connection` could not roll back, and hides the reason
    # The detail that follows the first line quotes the row's values.
    state, text = first_of(error, "sqlstate", "pgcode"), text_of(error)
    message = text.partition("\n")[0]
    if isinstance(state, str) and re.fullmatch(r"[0-9A-Z]{5}", state):
        return Failure(f"sqlstate:{state}", message)
    if not any(base.__name__ == "OperationalError" for base in type(error).__mro__):
        return None
    code = next((code for code, signs in _WITHOUT_STATE.items() if re.search(signs, text)), None)
    return Failure(code, message) if code else None


def read_sqlalchemy_error(error: Any) -> Failure | None:
    """Read the driver's error inside it. SQLAlchemy's own text is left out, since it has the statement's parameters."""
    return read_driver_error(error.orig)
