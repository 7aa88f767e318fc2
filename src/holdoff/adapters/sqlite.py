"""A `Store` in one SQLite file, which any number of processes on one machine may share."""

import asyncio
import contextlib
import errno
import os
import random
import sqlite3
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from holdoff import telemetry
from holdoff.adapters import reporting
from holdoff.core import values
from holdoff.core.masking import printable
from holdoff.core.state import StateError
from holdoff.drivers.reconciler.ports import Stored, key_text

__all__ = ["SqliteStore"]

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"hold")
_SCHEMA_VERSION = 1
_SCHEMA = "CREATE TABLE records (key TEXT PRIMARY KEY, data TEXT, version TEXT NOT NULL) WITHOUT ROWID"
# Random and not counted, so that none comes back after a delete and an add, or after a backup is restored.
_NEW_VERSION = "hex(randomblob(12))"
_PAGE = 500
_LOOK_EVERY = 0.2  # seconds between two looks for what other connections have written


class SqliteStore:
    """Keeps each key's record in the database at `path`, for use in `async with`.

    It is created on first use, unless `create` is false. A call raises `TimeoutError` if the database stays locked
    for `timeout`, `StateError` if it is damaged or is not holdoff's, and `OSError` for a full disk and the like.
    What was saved before is kept.
    """

    def __init__(self, path: str | os.PathLike[str], *, timeout: values.Duration = 10.0, create: bool = True) -> None:
        if os.fspath(path) in ("", ":memory:"):  # SQLite's names for a database that does not last
            raise ValueError("a SqliteStore needs a file's path; holdoff.testing.MemoryStore keeps records in memory")
        self._path = Path(path).absolute()
        self._timeout: float = values.named("timeout", values.duration)(timeout)
        self._thread = ThreadPoolExecutor(1, "holdoff-sqlite")  # the only one that touches the connection
        self._connection: sqlite3.Connection | None = None
        self._existed = not create
        self._followers: list[_Follower] = []  # one for each `changes()` under way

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
            self._wrote(*keys)

        await self._run(insert)

    async def delete(self, key: str) -> None:
        """Remove a key and its record. Reconcile it afterwards, to discard its attempts."""
        await self._write(key, "DELETE FROM records WHERE key = ?", key_text(key), deletes=True)

    async def keys(self) -> list[str]:
        """All keys, ended ones included, in order."""
        return await self._run(lambda db: [key for (key,) in db.execute("SELECT key FROM records ORDER BY key")])

    async def records(self) -> AsyncGenerator[tuple[str, Stored], None]:
        """Each key with its record, in order, and in constant memory."""
        query = f"SELECT key, data, version FROM records {{}} ORDER BY key LIMIT {_PAGE}"
        page = await self._read(query.format(""))
        while page:
            for key, data, version in page:
                yield key, Stored(data, version)
            page = await self._read(query.format("WHERE key > ?"), page[-1][0])

    async def load(self, key: str) -> Stored | None:
        rows = await self._read("SELECT data, version FROM records WHERE key = ?", key_text(key))
        return Stored(*rows[0]) if rows else None

    async def save(self, key: str, data: str, *, version: str) -> bool:
        update = f"UPDATE records SET data = ?, version = {_NEW_VERSION} WHERE key = ? AND version = ?"
        return await self._write(key, update, data, key_text(key), version)

    async def changes(self) -> AsyncGenerator[str | None, None]:
        """None once it is listening, and then each key that anyone adds, saves or deletes."""
        follower = _Follower()

        # A thread keeps the time, so that a virtual clock has no timer to step through.
        def follow(report: reporting.Report, closed: threading.Event) -> None:
            follower.report = report
            report(None)
            pause = _LOOK_EVERY
            while not closed.wait(pause):
                began = time.monotonic()
                try:
                    self._thread.submit(lambda: closed.is_set() or self._in_thread(follower.look)).result()
                except sqlite3.Error as error:
                    if not _is_busy(error):
                        raise self._translate(error) from error
                pause = max(_LOOK_EVERY, 10 * (time.monotonic() - began))  # a large table is read less often

        self._followers.append(follower)
        try:
            await self._run(follower.look)
            async with contextlib.aclosing(reporting.from_thread(follow)) as changes:
                async for key in changes:
                    yield key
        finally:
            self._followers.remove(follower)

    async def close(self) -> None:
        """Let go of the file. A later call opens it again."""
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)

    async def _read(self, query: str, *parameters: object) -> list[Any]:
        return await self._run(lambda db: db.execute(query, parameters).fetchall())

    async def _write(self, key: str, statement: str, *parameters: object, deletes: bool = False) -> bool:
        def write(db: sqlite3.Connection) -> bool:
            if is_written := db.execute(statement, parameters).rowcount == 1:
                self._wrote(key, deleted=deletes)
            return is_written

        return await self._run(write)

    def _wrote(self, *keys: str, deleted: bool = False) -> None:
        for follower in list(self._followers):
            follower.note(keys, deleted)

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
        db.text_factory = _text_or_bytes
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
        if self._existed and not self._path.exists():
            return FileNotFoundError(errno.ENOENT, str(error), str(self._path))
        return OSError(number, str(error), str(self._path))

    def _unusable(self, problem: str) -> StateError:
        return StateError(f"{self._path} {problem}. The file was left as it is")


class _Follower:
    """Finds what other connections have changed, by comparing the rows with those that it last saw."""

    def __init__(self) -> None:
        self.report: reporting.Report = lambda key: None
        self._rows: dict[str, int | None] = {}
        self._seen: tuple[sqlite3.Connection, object] | None = None

    def note(self, keys: tuple[str, ...], deleted: bool) -> None:
        """Report the store's own writes, which leave `data_version` as it is."""
        for key in keys:
            if deleted:
                self._rows.pop(key, None)
            else:
                self._rows[key] = None
            self.report(key)

    def look(self, db: sqlite3.Connection) -> None:
        if (now := (db, _scalar(db, "PRAGMA data_version"))) == self._seen:
            return
        # The data counts too, since a person who mends a record may leave its version as it was.
        rows: dict[str, int | None] = {
            row[0]: hash(row) for row in db.execute("SELECT key, data, version FROM records")
        }
        for key in {key for key, _ in rows.items() ^ self._rows.items()}:
            self.report(key)
        self._rows, self._seen = rows, now


def _text_or_bytes(raw: bytes) -> str | bytes:
    """Decode text, or keep bytes that are not UTF-8. They damage one record, where sqlite3 would fail the query."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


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
