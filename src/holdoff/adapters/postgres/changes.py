"""Finding the keys that change: by LISTEN where that works, and otherwise by comparing the table with its last look."""

import contextlib
import itertools
import threading
import time
import uuid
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
# A restore makes the triggers anew, and only after the rows, which are therefore never reported.
_TRIGGERS = "SELECT oid FROM pg_trigger WHERE tgrelid = to_regclass('{records}') ORDER BY oid"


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
        triggers = self._rows(db, _TRIGGERS)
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
            if (found := self._rows(db, _TRIGGERS)) != triggers:
                triggers = found
                report(None)

    def _poll(self, db: Connection, report: Report, closed: threading.Event) -> None:
        known: dict[int, dict[str, int]] = {}
        last_store: list[Any] | None = None
        pause = 0.0
        while not closed.wait(pause):
            began = time.monotonic()
            changed = self._compare(db, known)
            # The row's last writer, and not its value: a load may have seen a pause that has ended since the last poll.
            store = self._rows(db, "SELECT token, xmin::text FROM {store}")
            for key in changed if last_store is not None else []:
                report(key)
            if store != last_store:
                report(None)
            last_store, pause = store, max(_LOOK_EVERY, 10 * (time.monotonic() - began))  # a large table less often

    def _compare(self, db: Connection, known: dict[int, dict[str, int]]) -> list[str]:
        """Bring `known`, the digest of each key by bucket, up to date, and return the keys that differed.

        The server sums the digests up, and only the rows of a bucket whose sum is not the known one are read.
        """
        sums = dict(self._rows(db, f"SELECT {_BUCKET}, sum({_DIGEST}) FROM {{records}} GROUP BY 1"))
        stale = [bucket for bucket in {*sums, *known} if sums.get(bucket, 0) != sum(known.get(bucket, {}).values())]
        found: dict[int, dict[str, int]] = {bucket: {} for bucket in stale}
        query = f"SELECT {_BUCKET}, key, {_DIGEST} FROM {{records}} WHERE {_BUCKET} = ANY(%s)"
        for bucket, key, digest in self._rows(db, query, stale) if stale else ():
            found[bucket][key] = digest
        changed = [key for bucket in stale for key in dict(found[bucket].items() ^ known.get(bucket, {}).items())]
        known.update(found)
        return changed

    def _rows(self, db: Connection, query: str, *parameters: object) -> list[Any]:
        return db.execute(self._table.statement(query), parameters).fetchall()
