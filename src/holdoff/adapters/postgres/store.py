"""`PostgresStore`: one row for each key."""

import asyncio
import contextlib
import threading
import uuid
from collections.abc import AsyncGenerator
from typing import Any, Self

from holdoff.adapters import reporting
from holdoff.adapters.postgres.address import Address, DriverError
from holdoff.adapters.postgres.connections import AbandonableCall, Connections
from holdoff.adapters.postgres.table import Table
from holdoff.core import values
from holdoff.drivers.reconciler.ports import Stored, key_text

_PAGE = 1000
_KEYS_PAGE = 20_000

Loads = list[tuple[str, "asyncio.Future[Stored | None]"]]


class PostgresStore:
    """Keeps each key's record in `table` at `url`. Use it in `async with`.

    The table is created on first use, unless `create` is false. A call raises `ConnectionError` while the server is
    away, `TimeoutError` after `timeout`, and `StateError` if the table is not holdoff's. The next call tries afresh.
    """

    def __init__(
        self, url: str, *, table: str = "holdoff_records", timeout: values.Duration = 10.0, create: bool = True
    ) -> None:
        seconds: float = values.named("timeout", values.positive_duration)(timeout)
        self._address = Address(url, seconds)
        self._table = Table(table, self._address.name, create)
        self._connections = Connections(self._address, self._table.prepare, seconds)
        self._unsent: dict[asyncio.AbstractEventLoop, Loads] = {}
        self._sending: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self._connections.run(lambda db: None)
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def add(self, *keys: str) -> None:
        """Create keys, all or none. One that exists keeps its record."""
        if bad := [key for key in keys if not _can_hold(key)]:
            raise ValueError(f"PostgreSQL cannot hold the key {values.shown(bad[0])}, with its null or lone surrogate")
        # In order, or two replicas that add the same keys could deadlock.
        await self._write("INSERT INTO {} (key) SELECT unnest(%s::text[]) ON CONFLICT DO NOTHING", sorted(keys))

    async def delete(self, key: str) -> None:
        """Remove a key and its record. Reconcile it afterwards, to discard its attempts."""
        if _can_hold(key):
            await self._write("DELETE FROM {} WHERE key = %s", key)

    async def keys(self) -> list[str]:
        """All keys, ended ones included, in order."""
        return [key async for page in self._pages("key", _KEYS_PAGE) for (key,) in page]

    async def records(self) -> AsyncGenerator[tuple[str, Stored], None]:
        """Each key with its record, in order, and in constant memory."""
        async for page in self._pages("key, data, version", _PAGE):
            for key, data, version in page:
                yield key, Stored(data, version)

    async def load(self, key: str) -> Stored | None:
        """Loads that are asked for in one pass of the event loop share a query."""
        if not _can_hold(key):
            return None
        loop = asyncio.get_running_loop()
        loaded: asyncio.Future[Stored | None] = loop.create_future()
        if loop not in self._unsent:
            self._unsent[loop] = []
            loop.call_soon(self._send, loop)
        self._unsent[loop].append((key, loaded))
        return await loaded

    async def save(self, key: str, data: str, *, version: str) -> bool:
        # The new version matches too, so a save that is repeated after its answer was lost still says True.
        update = "UPDATE {} SET data = %s, version = %s WHERE key = %s AND version IN (%s, %s)"
        new = str(uuid.uuid4())
        return _can_hold(key) and await self._write(update, data, new, key, version, new) == 1

    async def changes(self) -> AsyncGenerator[str | None, None]:
        """None once it is listening, and then each key that anyone adds, saves or deletes."""
        call = AbandonableCall()

        def listen(report: reporting.Report, closed: threading.Event) -> None:
            try:
                with contextlib.closing(self._address.connect()) as db, call.using(db):
                    self._table.prepare(db)
                    db.execute(f"LISTEN {self._table.quoted}")
                    report(None)
                    for notice in db.notifies():
                        report(notice.payload[1:] if notice.payload else None)
            except DriverError as error:
                report(self._address.translate(error))

        try:
            async with contextlib.aclosing(reporting.from_thread(listen)) as changes:
                async for key in changes:
                    yield key
        finally:
            call.abandon()

    async def close(self) -> None:
        """Let go of the connections. A later call opens them again."""
        self._connections.close()

    def _send(self, loop: asyncio.AbstractEventLoop) -> None:
        task = loop.create_task(self._load_all(self._unsent.pop(loop)))
        self._sending.add(task)
        task.add_done_callback(self._sending.discard)

    async def _load_all(self, loads: Loads) -> None:
        try:
            query = "SELECT key, data, version FROM {} WHERE key = ANY(%s::text[])"
            rows = await self._read(query, [key for key, _ in loads])
            found = {key: Stored(data, version) for key, data, version in rows}
            for key, loaded in loads:
                if not loaded.done():
                    loaded.set_result(found.get(key))
        except Exception as error:
            for _, loaded in loads:
                if not loaded.done():
                    loaded.set_exception(error)
        finally:
            for _, loaded in loads:
                loaded.cancel()  # only if this task was cancelled first

    async def _pages(self, columns: str, size: int) -> AsyncGenerator[list[tuple[Any, ...]], None]:
        page = await self._read(f"SELECT {columns} FROM {{}} ORDER BY key LIMIT {size}")
        while page:
            yield page
            page = await self._read(f"SELECT {columns} FROM {{}} WHERE key > %s ORDER BY key LIMIT {size}", page[-1][0])

    async def _read(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        statement = query.format(self._table.quoted)
        return await self._connections.run(lambda db: db.execute(statement, parameters).fetchall())

    async def _write(self, query: str, *parameters: object) -> int:
        statement = query.format(self._table.quoted)
        return await self._connections.run(lambda db: db.execute(statement, parameters).rowcount)


def _can_hold(key: str) -> bool:
    return "\0" not in key_text(key) and (key.isascii() or key.encode(errors="replace").decode() == key)
