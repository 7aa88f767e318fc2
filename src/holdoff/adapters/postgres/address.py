"""Where the server is, and errors about it that hold no password."""

import math
import os
import re
from typing import Any

from holdoff import extras
from holdoff.core.masking import for_log

with extras.required("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

Connection = psycopg.Connection[tuple[Any, ...]]
ClientCursor = psycopg.ClientCursor
DriverError = psycopg.Error
InsufficientPrivilege = psycopg.errors.InsufficientPrivilege
ReadOnly = psycopg.errors.ReadOnlySqlTransaction
# The server has undone the statement for the sake of another, and it may be run again.
LOST_A_RACE = (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected)

# A listener only ever reads, so without these it would not notice for hours that its server's machine has gone.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3, "tcp_user_timeout": 25_000}
_MALFORMED = (
    "that is not a PostgreSQL URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or it has an unknown option."
    " In a password, percent-encode @ / ? & % and spaces"
)


class Address:
    def __init__(self, url: str, timeout: float) -> None:
        if not isinstance(url, str):
            raise TypeError(f"a PostgreSQL URL must be text, not {type(url).__name__}")
        if (given := _parse(url)) is None:
            raise ValueError(_MALFORMED)
        defaults = {"connect_timeout": math.ceil(timeout), "fallback_application_name": "holdoff", **_KEEPALIVES}
        if "," in given.get("host", "") and "PGTARGETSESSIONATTRS" not in os.environ:
            defaults["target_session_attrs"] = "read-write"  # of several hosts, the primary
        self._settings: dict[str, Any] = {**defaults, **given, "client_encoding": "UTF8"}
        self._secrets = [str(given[name]) for name in ("password", "sslpassword") if given.get(name)]
        server = ":".join(str(given[name]) for name in ("host", "port") if name in given)
        self.name = for_log(f"postgresql://{server}/{given.get('dbname', '')}")

    def connect(self) -> Connection:
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)  # a pooler would lose them

    def translate(self, error: psycopg.Error) -> OSError:
        """The driver's error as an `OSError` that holds no password.

        Raise it outside the `except`: the driver's own error holds the connection, and so the password.
        """
        text = error.diag.message_primary or str(error)
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        message = f"{self.name}: {for_log(' '.join(text.split()))}"
        if isinstance(error, InsufficientPrivilege):
            return PermissionError(message)
        is_outage = isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08")[:2] in ("08", "57")
        return ConnectionError(message) if is_outage or isinstance(error, ReadOnly) else OSError(message)


def _parse(url: str) -> dict[str, Any] | None:
    try:
        given: dict[str, Any] = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # their messages quote the text
        return None
    # An unencoded @ or / puts the rest of a password where a host, port or database should be, and errors name those.
    is_split = "@" in given.get("host", "")[1:] or not re.fullmatch("[0-9,]*", given.get("port", ""))
    return None if is_split or re.match(r"\w+://([^/?]*@[^/?]*@|[^?]*/[^?]*@)", url) else given
