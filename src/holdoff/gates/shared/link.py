"""One gate's connection to its server.

Calls join a line, which a thread sends on in one pipeline. So no gate or event loop waits for the network, and a
busy loop is never mistaken for a slow server. Once the server is lost every call gets None at once, while another
thread tries again.
"""

import contextlib
import hashlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from holdoff import extras, telemetry
from holdoff.core import values
from holdoff.gates.shared.address import Address

with extras.required("redis"):
    import redis
    from redis.connection import parse_url

RECONNECT_SECONDS = 0.5
_IDLE_SECONDS = 2.0  # after which the line's thread ends
_LONGEST_PIPELINE = 256
_LONGEST_TIMEOUT = 3600.0  # the platform's timers overflow on huge ones
# A pool's size, and its wait for a free connection. A link has one connection of its own, which keeps within both.
_POOL_OPTIONS = ("max_connections", "timeout")

Arguments = tuple[float, ...]
Reply = float | None  # None: the server is lost
_Run = tuple[str, Arguments]  # on a key
_Call = tuple[_Run, Callable[[Reply], object]]


class Link:
    """Runs one script on one key, or on that of a group. Its arguments are `settings`, then each call's own.

    With `settings` alone the script must write the key and spend nothing. That tests each new connection, so a
    server that answers PING but refuses the script stays lost.
    """

    def __init__(self, gate: str, address: Address, timeout: float, script: str, key: str, settings: Arguments) -> None:
        self.lost = False
        self._gate, self._address, self._timeout = gate, address, min(timeout, _LONGEST_TIMEOUT)
        digest = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        self._key, self._settings = key, [str(setting).encode() for setting in settings]
        self._by_digest, self._in_full = (b"EVALSHA", digest.encode(), b"1"), (b"EVAL", script.encode(), b"1")
        self._closed = False
        self._turn = threading.Lock()  # held by whoever is using the connection
        self._connection: Any = None
        self._line: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self._starting = threading.Lock()  # guards `_served`
        self._served = False  # a thread is serving the line
        try:
            self._unconnected()
        except Exception:  # its text may quote the URL
            raise values.SettingError("url", "has an option after '?' that redis-py does not take") from None

    def send(self, key: str, arguments: Arguments, deliver: Callable[[Reply], object]) -> None:
        """Run the script without waiting. `deliver` is called with the reply, usually from another thread."""
        if not self.lost:
            with contextlib.suppress(RuntimeError), self._starting:  # no thread to be had
                if not self._served:
                    _in_background(self._serve_line)
                    self._served = True
                return self._line.put(((key, arguments), deliver))
        deliver(None)
        return None

    def call_all(self, runs: Sequence[_Run]) -> list[Reply]:
        """Run the script on each key, and wait for the replies."""
        replies = []
        for start in range(0, len(runs), _LONGEST_PIPELINE):
            with self._turn:
                replies += self._exchange(runs[start : start + _LONGEST_PIPELINE])
        return replies

    def close(self) -> None:
        """Never waits. Calls that are under way still get their replies."""
        self._closed = True
        if self._turn.acquire(blocking=False):
            self._hang_up()
            self._turn.release()

    def _serve_line(self) -> None:
        while True:
            try:
                self._serve([self._line.get(timeout=_IDLE_SECONDS)])
            except queue.Empty:
                with self._starting:
                    if self._line.empty():
                        self._served = False
                        return

    def _serve(self, calls: list[_Call]) -> None:
        with self._turn:
            while len(calls) < _LONGEST_PIPELINE and not self._line.empty():
                calls.append(self._line.get())
            replies = self._exchange([run for run, _ in calls])
        for (_, deliver), reply in zip(calls, replies, strict=True):
            deliver(reply)

    def _exchange(self, calls: Sequence[_Run]) -> list[Reply]:
        """One round trip. A connection that was closed while idle, or a flushed script, earns a second."""
        replies: list[Reply] = []
        for command in () if self.lost else (self._by_digest, self._in_full):
            connection = self._connection
            try:
                connection = self._connection = connection or self._open_in_time()
                unanswered = [(*command, key, *self._settings, *arguments) for key, arguments in calls[len(replies) :]]
                connection.send_packed_command(connection.pack_commands(unanswered), check_health=False)
                for _ in unanswered:
                    replies.append(float(connection.read_response()))
                return replies
            except BaseException as error:
                self._hang_up()  # or a late reply would answer the next call
                if not isinstance(error, Exception):
                    raise
                if connection is None or command is self._in_full or isinstance(error, redis.TimeoutError):
                    self._lose(error)
                    break
        return replies + [None] * (len(calls) - len(replies))

    def _lose(self, error: Exception) -> None:
        self.lost = True
        try:
            _in_background(self._recover)
        except RuntimeError:  # no thread to be had, so the next call tries instead
            self.lost = False
        with contextlib.suppress(Exception):  # a faulty log filter must not end the thread that callers wait on
            cause = self._address.censor(f"{type(error).__name__}: {error}")
            telemetry.server_lost(self._gate, str(self._address), cause)

    def _recover(self) -> None:
        while True:
            time.sleep(RECONNECT_SECONDS)
            if self._closed:
                return
            try:
                connection = self._open()
            except Exception:
                continue
            with self._turn:
                self._connection, self.lost = connection, False
            telemetry.server_found(self._gate, str(self._address))
            return

    def _open_in_time(self) -> Any:
        """Connect within the time-out. That takes a thread, since looking up a host's name has none of its own."""
        opened: Future[Any] = Future()

        def attempt() -> None:
            try:
                opened.set_result(self._open())
            except Exception as error:
                opened.set_exception(error)

        try:
            _in_background(attempt).join(self._timeout)
        except RuntimeError:  # early releases of Python 3.12 start no thread once the main one has ended
            attempt()
        if not opened.done():
            raise TimeoutError(f"no connection within {values.spell(self._timeout)}")
        return opened.result()

    def _open(self) -> Any:
        connection = self._unconnected()
        try:
            connection.send_command(*self._in_full, self._key, *self._settings, check_health=False)
            float(connection.read_response())
        except BaseException:
            connection.disconnect()
            raise
        return connection

    def _unconnected(self) -> Any:
        # Under protocol 3 a server may tell redis-py to lengthen its time-outs.
        options = {"protocol": 2, **parse_url(self._address.whole)}  # type: ignore[no-untyped-call]
        options |= {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout, "retry_on_timeout": False}
        for name in _POOL_OPTIONS:
            options.pop(name, None)
        if options.get("connection_class") is redis.SSLConnection:
            # Unless it is told to, redis-py 5.2 takes a certificate that was issued to any other host.
            verifies = options.get("ssl_cert_reqs") != "none"
            options["ssl_check_hostname"] = verifies and options.get("ssl_check_hostname", True)
        return options.pop("connection_class", redis.Connection)(**options)

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="holdoff-shared", daemon=True)
    thread.start()
    return thread
