"""A `Store` in one SQLite file, which any number of processes on one machine may share."""

from holdoff.adapters.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
