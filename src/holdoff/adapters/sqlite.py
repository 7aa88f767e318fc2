"""A `Store` in one SQLite file, which any number of processes on one machine may share."""

import asyncio
import errno
import os
import random
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

from holdoff import telemetry
from holdoff.core import values
from holdoff.core.failure import printable
from holdoff.core.state import StateError
from holdoff.drivers.reconciler.ports import Stored, key_text

__all__ = ["SqliteStore"]

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"hold")
_SCHEMA_VERSION = 1
_SCHEMA = "CREATE TABLE records (key TEXT PRIMARY KEY, data TEXT, version TEXT NOT NULL) WITHOUT ROWID"
# Random and not counted, so that none comes back after a delete and an add, or after a backup is restored.
_NEW_VERSION = "hex(randomblob(12))"


class SqliteStore:
    """Keeps each key's record in the database at `path`, which is created on first use. Use it in `async with`.

    A call raises `TimeoutError` if the database stays locked for `timeout`, `StateError` if it is damaged or is
    not holdoff's, and `OSError` for a full disk and the like. What was saved before is kept.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: values.Duration = 10.0) -> None:
        if os.fspath(path) in ("", ":memory:"):  # SQLite's names for a database that does not last
            raise ValueError("a SqliteStore needs a file's path; holdoff.testing.MemoryStore keeps records in memory")
        self._path = Path(path).absolute()
        self._timeout: float = values.named("timeout", values.duration)(timeout)
        self._thread = ThreadPoolExecutor(1, "holdoff-sqlite")  # the only one that touches the connection
        self._connection: sqlite3.Connection | None = None
        self._existed = False

    async def __aenter__(self) -> Self:
        await self._run(lambda db: None)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def add(self, *keys: str) -> None:
        """Create keys, all or none. One that exists keeps its record."""
        rows = [(key_text(key),) for key in keys]

        def insert(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany(f"INSERT OR IGNORE INTO records VALUES (?, NULL, {_NEW_VERSION})", rows)

        await self._run(insert)

    async def delete(self, key: str) -> None:
        """Remove a key and its record. Reconcile it afterwards, to discard its attempts."""
        await self._run(lambda db: db.execute("DELETE FROM records WHERE key = ?", (key_text(key),)).rowcount)

    async def keys(self) -> list[str]:
        """All keys, ended ones included, in order."""
        return await self._run(lambda db: [key for (key,) in db.execute("SELECT key FROM records ORDER BY key")])

    async def load(self, key: str) -> Stored | None:
        query = "SELECT data, version FROM records WHERE key = ?"
        rows = await self._run(lambda db: db.execute(query, (key_text(key),)).fetchall())
        return Stored(*rows[0]) if rows else None

    async def save(self, key: str, data: str, *, version: str) -> bool:
        update = f"UPDATE records SET data = ?, version = {_NEW_VERSION} WHERE key = ? AND version = ?"
        return await self._run(lambda db: db.execute(update, (data, key_text(key), version)).rowcount == 1)

    async def close(self) -> None:
        """Let go of the file. A later call opens it again."""
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in the database's thread. Locks are waited for here, so a blocked write holds up no read."""
        loop, give_up_at = asyncio.get_running_loop(), time.monotonic() + self._timeout
        while True:
            try:
                return await loop.run_in_executor(self._thread, self._in_thread, work)
            except sqlite3.Error as error:
                if not _is_busy(error) or time.monotonic() >= give_up_at:
                    raise self._translate(error) from error
            await asyncio.sleep(random.uniform(0.001, 0.02))

    def _in_thread(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._connection or self._connect())
        except sqlite3.Error as error:
            if _is_damage(error):
                self._disconnect()  # the next call sees the file afresh, in case someone has mended it
            raise

    def _connect(self) -> sqlite3.Connection:
        if not self._existed and self._path.is_file() and not self._path.stat().st_size:
            telemetry.logger.warning("%s is an empty file, so it starts with no records", printable(str(self._path)))
        # A database that vanishes must not come back empty: every key would look deleted.
        uri = f"{self._path.as_uri()}?mode={'rw' if self._existed else 'rwc'}"
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)
        try:
            if not self._existed and _is_blank(db):
                db.execute("PRAGMA journal_mode = WAL")
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    if _is_blank(db):  # unless another process has just done this
                        db.execute(_SCHEMA)
                        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                        db.execute(f"PRAGMA user_version = {_SCHEMA_VERSION}")
            self._check(db)
            db.execute("PRAGMA synchronous = FULL")  # a count that was saved outlasts a power cut
        except BaseException:
            db.close()
            raise
        self._connection, self._existed = db, True
        return db

    def _check(self, db: sqlite3.Connection) -> None:
        if _scalar(db, "PRAGMA application_id") != _APPLICATION_ID:
            raise self._unusable("is not a holdoff database")
        if (version := _scalar(db, "PRAGMA user_version")) != _SCHEMA_VERSION:
            raise self._unusable(f"has schema version {version}, not {_SCHEMA_VERSION}; upgrade holdoff to read it")
        # Damage can hide a row without an error, and a hidden key would be taken for a deleted one.
        if (verdict := _scalar(db, "PRAGMA integrity_check(1)")) != "ok":
            raise self._unusable(f"is damaged ({' '.join(str(verdict).split())})")

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _translate(self, error: sqlite3.Error) -> Exception:
        if _is_busy(error):
            waited = values.spell(self._timeout)
            return TimeoutError(f"{self._path}: another connection kept the database locked for {waited}")
        if _is_damage(error):
            return self._unusable(f"is damaged ({error})")
        number = errno.ENOSPC if _code(error) == sqlite3.SQLITE_FULL else errno.EIO
        if not self._path.parent.is_dir():
            return FileNotFoundError(errno.ENOENT, "the database's directory does not exist", str(self._path))
        return OSError(number, str(error), str(self._path))

    def _unusable(self, problem: str) -> StateError:
        return StateError(f"{self._path} {problem}. The file was left as it is")


def _scalar(db: sqlite3.Connection, query: str) -> object:
    return db.execute(query).fetchall()[0][0]


def _is_blank(db: sqlite3.Connection) -> bool:
    return not (_scalar(db, "SELECT count(*) FROM sqlite_master") or _scalar(db, "PRAGMA application_id"))


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _is_damage(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
