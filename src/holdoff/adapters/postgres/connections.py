"""A few connections, each used by one thread at a time. Threads serve any event loop, and a virtual clock's too."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from holdoff.adapters.postgres.address import Address, Connection, DriverError
from holdoff.core import values

T = TypeVar("T")

_MOST = 4


class Connections:
    """A pool of connections and their threads. `prepare` is called on each new connection."""

    def __init__(self, address: Address, prepare: Callable[[Connection], None], timeout: float) -> None:
        self._address, self._prepare, self._timeout = address, prepare, timeout
        self._threads = ThreadPoolExecutor(_MOST, "holdoff-postgres")
        self._idle: list[Connection] = []

    async def run(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in a thread, within the time-out.

        `work` must be safe to repeat: a connection that broke while it was idle is found out only by using it.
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
                    with self._lent(db, call):
                        return work(db)
                except DriverError:
                    if not db.closed or call.is_abandoned:
                        raise
            with self._lent(db := self._address.connect(), call, is_new=True):
                return work(db)
        except DriverError as error:
            failure = self._address.translate(error)
        raise failure

    @contextlib.contextmanager
    def _lent(self, db: Connection, call: "AbandonableCall", is_new: bool = False) -> Iterator[None]:
        is_prepared = not is_new
        try:
            with call.using(db):
                if is_new:
                    self._prepare(db)
                    is_prepared = True
                yield
        finally:
            if is_prepared and not (db.closed or call.is_abandoned):
                self._idle.append(db)
            else:
                db.close()


class AbandonableCall:
    """Lets whoever has stopped waiting for a thread end its wait for the server too."""

    def __init__(self) -> None:
        self.is_abandoned, self._lock = False, threading.Lock()
        self._socket: socket.socket | None = None

    @contextlib.contextmanager
    def using(self, db: Connection) -> Iterator[None]:
        with socket.socket(fileno=socket.dup(db.fileno())) as own:  # libpq may close its descriptor at any time
            with self._lock:
                if self.is_abandoned:
                    raise ConnectionAbortedError("the call was abandoned")
                self._socket = own
            try:
                yield
            finally:
                with self._lock:
                    self._socket = None

    def abandon(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.is_abandoned = True
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)
