"""Reads SQLite's errors as `sqlite:BUSY`, `sqlite:CONSTRAINT_UNIQUE` and so on."""

import sqlite3

import holdoff


@holdoff.gives_codes("sqlite")
def read_error(error: sqlite3.Error) -> holdoff.Failure | None:
    name = getattr(error, "sqlite_errorname", None)
    if name is None:  # raised by Python's module, and not by SQLite
        return None
    return holdoff.Failure(f"sqlite:{name.removeprefix('SQLITE_')}", str(error))
