"""A few connections, each used by one thread at a time. Threads serve any event loop, and a virtual clock's too."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from holdoff.adapters.postgres.address import LOST_A_RACE, Address, Connection, DriverError, ReadOnly
from holdoff.core import values

T = TypeVar("T")

_MOST = 4


class Connections:
    """A pool of connections and their threads. `prepare(db, is_new)` is called before each use of one."""

    def __init__(self, address: Address, prepare: Callable[[Connection, bool], None], timeout: float) -> None:
        self._address, self._prepare, self._timeout = address, prepare, timeout
        self._threads = ThreadPoolExecutor(_MOST, "holdoff-postgres")
        self._idle: list[Connection] = []

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in a thread, within the time-out.

        `work` must be safe to repeat: a connection that broke while it was idle, or whose server is no longer the
        primary, is found out only by using it.
        """
        call = AbandonableCall()
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.get_running_loop().run_in_executor(self._threads, self._in_thread, work, call)
        except TimeoutError:
            raise TimeoutError(f"{self._address.name} did not answer within {values.spell(self._timeout)}") from None
        finally:
            call.abandon()

    def close(self) -> None:
        while (db := self._take_idle()) is not None:
            db.close()

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _in_thread(self, work: Callable[[Connection], T], call: "AbandonableCall") -> T:
        try:
            if (db := self._take_idle()) is not None:
                try:
                    return self._use(db, work, call, is_new=False)
                except DriverError:
                    if not db.closed or call.is_abandoned:
                        raise
            db = self._address.connect()
            db.add_notify_handler(lambda notice: None)  # a pooler may pass on another's, and psycopg would keep them
            return self._use(db, work, call, is_new=True)
        except DriverError as error:
            failure = self._address.translate(error)
        raise failure

    def _use(self, db: Connection, work: Callable[[Connection], T], call: "AbandonableCall", is_new: bool) -> T:
        is_good = not is_new
        try:
            with call.using(db):
                self._prepare(db, is_new)
                is_good = True
                while True:
                    with contextlib.suppress(*LOST_A_RACE):
                        return work(db)
        except ReadOnly:  # a new connection may find the new primary
            is_good = False
            self.close()
            raise
        finally:
            if is_good and not (db.closed or call.is_abandoned):
                self._idle.append(db)
            else:
                db.close()


class AbandonableCall:
    """Lets whoever has stopped waiting for a thread end its wait for the server too."""

    def __init__(self) -> None:
        self.is_abandoned, self._lock = False, threading.Lock()
        self._sockets: list[socket.socket] = []

    @contextlib.contextmanager
    def using(self, db: Connection) -> Iterator[None]:
        with socket.socket(fileno=socket.dup(db.fileno())) as own:  # libpq may close its descriptor at any time
            with self._lock:
                if self.is_abandoned:
                    raise ConnectionAbortedError("the call was abandoned")
                self._sockets.append(own)
            try:
                yield
            finally:
                with self._lock:
                    self._sockets.remove(own)

    def abandon(self) -> None:
        with self._lock:
            self.is_abandoned = True
            for own in self._sockets:
                with contextlib.suppress(OSError):
                    own.shutdown(socket.SHUT_RDWR)
