"""The file: its schema, making sure that it is ours and is still there, and the thread that talks to it."""

import asyncio
import contextlib
import errno
import os
import random
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from holdoff import telemetry
from holdoff.core import values
from holdoff.core.masking import printable
from holdoff.core.state import StateError

T = TypeVar("T")

# Random and not counted, so that none comes back after a delete and an add, or after a backup is restored.
RANDOM_TEXT = "hex(randomblob(12))"
_APPLICATION_ID = int.from_bytes(b"hold")
# The statements that each version of the schema adds.
_SCHEMAS = (
    [
        "CREATE TABLE records (key TEXT PRIMARY KEY, data TEXT, version TEXT NOT NULL) WITHOUT ROWID",
        f"PRAGMA application_id = {_APPLICATION_ID}",
    ],
    [
        "CREATE TABLE store (token TEXT NOT NULL, paused_until REAL)",
        f"INSERT INTO store VALUES ({RANDOM_TEXT}, NULL)",
    ],
)


class Database:
    """One connection, and the only thread that touches it. An older schema is left as it is until `will_write`."""

    def __init__(self, path: Path, timeout: float, create: bool) -> None:
        self._path, self._timeout = path, timeout
        self._thread = ThreadPoolExecutor(1, "holdoff-sqlite")
        self._connection: sqlite3.Connection | None = None
        self._existed, self.will_write = not create, create
        self._inode: tuple[int, int] | None = None  # of the file that is open
        self._token: str | None = None  # from the first time that the file had one
        self._is_current = False
        self.identity: str | None = None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` in the thread. Locks are waited for here, so a blocked write holds up no read."""
        loop, give_up_at = asyncio.get_running_loop(), time.monotonic() + self._timeout
        while True:
            try:
                return await loop.run_in_executor(self._thread, self._in_thread, work)
            except sqlite3.Error as error:
                if not _is_busy(error) or time.monotonic() >= give_up_at:
                    raise self._translate(error) from error
            await asyncio.sleep(random.uniform(0.001, 0.02))

    def try_once(self, work: Callable[[sqlite3.Connection], None], unless: Callable[[], bool]) -> None:
        """As `run`, from a thread with no event loop. It does nothing if the database is locked."""
        try:
            self._thread.submit(lambda: unless() or self._in_thread(work)).result()
        except sqlite3.Error as error:
            if not _is_busy(error):
                raise self._translate(error) from error

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)

    def paused_until(self, db: sqlite3.Connection) -> float | None:
        until: float | None = scalar(db, "SELECT max(paused_until) FROM store") if self._is_current else None
        return until

    def checked_token(self, db: sqlite3.Connection) -> str | None:
        """Refuse any store but the one that was first opened. A restore can put another in the same file."""
        token: str | None = scalar(db, "SELECT max(token) FROM store") if _schema_of(db) == len(_SCHEMAS) else None
        if self._token not in (None, token):  # all of our keys would look deleted
            problem = "another store has taken its place. Put it back, or restart to use the new one"
            raise FileNotFoundError(errno.ENOENT, problem, str(self._path))
        return token

    def _in_thread(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            if self._connection is not None and _inode_of(self._path) != self._inode:
                telemetry.logger.warning("%s was removed or replaced while it was open", printable(str(self._path)))
                self._disconnect()
            db = self._connection or self._connect()
            if not self._is_current:
                self._identify(db)
            return work(db)
        except sqlite3.Error as error:
            if _is_damage(error):
                self._disconnect()  # the next call sees the file afresh, in case someone has mended it
            raise
        except OSError:
            self._disconnect()
            raise

    def _connect(self) -> sqlite3.Connection:
        if not self._existed and self._path.is_file() and not self._path.stat().st_size:
            telemetry.logger.warning("%s is an empty file, so it starts with no records", printable(str(self._path)))
        # A database that vanishes must not come back empty: every key would look deleted.
        uri = f"{self._path.as_uri()}?mode={'rw' if self._existed else 'rwc'}"
        inode = _inode_of(self._path)
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None)
        db.text_factory = _text_or_bytes
        try:
            if not self._existed and _is_blank(db):
                db.execute("PRAGMA journal_mode = WAL")
                _upgrade(db)
            self._check(db)
            db.execute("PRAGMA synchronous = FULL")  # a count that was saved outlasts a power cut
        except BaseException:
            db.close()
            raise
        self._connection, self._existed, self._inode = db, True, inode or _inode_of(self._path)
        return db

    def _check(self, db: sqlite3.Connection) -> None:
        if scalar(db, "PRAGMA application_id") != _APPLICATION_ID:
            raise self._unusable("is not a holdoff database")
        if not 1 <= (version := _schema_of(db)) <= len(_SCHEMAS):
            raise self._unusable(f"has schema version {version}, not {len(_SCHEMAS)}; upgrade holdoff to read it")
        # Damage can hide a row without an error, and a hidden key would be taken for a deleted one.
        if (verdict := scalar(db, "PRAGMA integrity_check(1)")) != "ok":
            raise self._unusable(f"is damaged ({' '.join(str(verdict).split())})")

    def _identify(self, db: sqlite3.Connection) -> None:
        """Bring the schema up to date if it may be, and note which store this is."""
        if self.will_write and self._token is None and _schema_of(db) < len(_SCHEMAS):
            _upgrade(db)
        if (token := self.checked_token(db)) is not None:
            self._token, self._is_current, self.identity = token, True, f"{os.path.realpath(self._path)}#{token}"

    def _disconnect(self) -> None:
        db, self._connection, self._is_current = self._connection, None, False
        if db is not None:
            if _inode_of(self._path) != self._inode:
                # The log goes by the path, and SQLite would apply what is left in it to the next file there.
                with contextlib.suppress(sqlite3.Error):
                    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            db.close()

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


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def scalar(db: sqlite3.Connection, query: str) -> Any:
    return db.execute(query).fetchall()[0][0]


def _schema_of(db: sqlite3.Connection) -> int:
    return int(scalar(db, "PRAGMA user_version"))


def _upgrade(db: sqlite3.Connection) -> None:
    with transaction(db):
        for version in range(_schema_of(db), len(_SCHEMAS)):  # none, if another process has just done this
            for statement in (*_SCHEMAS[version], f"PRAGMA user_version = {version + 1}"):
                db.execute(statement)


def _inode_of(path: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino


def _text_or_bytes(raw: bytes) -> str | bytes:
    """Decode text, or keep bytes that are not UTF-8. They damage one record, where sqlite3 would fail the query."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _is_blank(db: sqlite3.Connection) -> bool:
    marks = "SELECT count(*) FROM sqlite_master", "PRAGMA application_id", "PRAGMA user_version"
    return not any(scalar(db, mark) for mark in marks)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_busy(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def _is_damage(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
