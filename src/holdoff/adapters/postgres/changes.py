"""Finding the keys that change: by LISTEN where that works, and otherwise by comparing the table with its last look."""

import contextlib
import itertools
import threading
import time
import uuid
from collections import defaultdict
from typing import Any

from holdoff import telemetry
from holdoff.adapters.postgres.address import Address, Connection, DriverError
from holdoff.adapters.postgres.connections import AbandonableCall
from holdoff.adapters.postgres.table import Table
from holdoff.adapters.reporting import Report

_ECHO_WITHIN = 1.0  # seconds
_ECHO_EVERY = 10.0
_LOOK_EVERY = 0.5
_BUCKET = "hashtext(key) & 1023"
_DIGEST = "hashtextextended(key || version, 0)"


class Follower:
    """One `changes()`. `follow` runs in a thread, on connections of its own, until `stop`."""

    def __init__(self, address: Address, table: Table) -> None:
        self._address, self._table, self._call = address, table, AbandonableCall()

    def stop(self) -> None:
        self._call.abandon()

    def follow(self, report: Report, closed: threading.Event) -> None:
        try:
            with contextlib.closing(self._address.connect()) as db, self._call.using(db):
                self._table.prepare(db, is_new=True)
                with contextlib.closing(self._address.connect()) as listener, self._call.using(listener):
                    self._listen(listener, db, report)
                telemetry.logger.info("%s does not deliver notifications, so it is polled", self._address.name)
                self._poll(db, report, closed)
        except DriverError as error:
            report(self._address.translate(error))

    def _listen(self, listener: Connection, db: Connection, report: Report) -> None:
        """Report changes for as long as the listener hears an echo that another connection sends it.

        Behind a pooler in transaction mode LISTEN succeeds, and nothing is ever heard.
        """
        echo = f"holdoff_{uuid.uuid4().hex}"
        listener.execute(f'LISTEN "{self._table.name}"; LISTEN {echo}')
        for is_first in itertools.chain([True], itertools.repeat(False)):
            db.execute(f"NOTIFY {echo}")
            is_heard = False
            for notice in listener.notifies(timeout=_ECHO_WITHIN if is_first else _ECHO_EVERY):
                if is_first and not is_heard:
                    report(None)
                is_heard = True
                if notice.channel != echo:
                    report(notice.payload[1:] if notice.payload else None)
            if not is_heard:
                return

    def _poll(self, db: Connection, report: Report, closed: threading.Event) -> None:
        """The server sums up the rows in buckets, and only those of a bucket whose sum has changed are read."""
        known: dict[int, dict[str, int]] = {}
        sums: dict[int, Any] = {}
        store, pause = None, 0.0
        while not closed.wait(pause):
            began = time.monotonic()
            now = dict(self._rows(db, f"SELECT {_BUCKET}, sum({_DIGEST}) FROM {{records}} GROUP BY 1"))
            found: defaultdict[int, dict[str, int]] = defaultdict(dict)
            if changed := list({bucket for bucket, _ in now.items() ^ sums.items()}):
                query = f"SELECT {_BUCKET}, key, {_DIGEST} FROM {{records}} WHERE {_BUCKET} = ANY(%s)"
                for bucket, key, digest in self._rows(db, query, changed):
                    found[bucket][key] = digest
            for bucket in changed:
                for key in dict(found[bucket].items() ^ known.get(bucket, {}).items()) if store else ():
                    report(key)
                known[bucket], sums[bucket] = found[bucket], sum(found[bucket].values())
                if not found[bucket]:
                    del known[bucket], sums[bucket]
            if store != (store := self._rows(db, "SELECT max(token), max(paused_until) FROM {store}")):
                report(None)
            pause = max(_LOOK_EVERY, 10 * (time.monotonic() - began))  # a large table is read less often

    def _rows(self, db: Connection, query: str, *parameters: object) -> list[Any]:
        return db.execute(self._table.statement(query), parameters).fetchall()
