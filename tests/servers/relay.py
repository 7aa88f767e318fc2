"""Loopback sockets that fail as a network does."""

import contextlib
import socket
import threading


@contextlib.contextmanager
def refusing_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


class Relay:
    """Passes bytes to and from a server, until `cut` drops every connection."""

    def __init__(self, server_port):
        self._server_port, self._sockets, self._pumps = server_port, [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._closing = False

    def __enter__(self):
        self._accepting.start()
        return self

    def __exit__(self, *error):
        self._closing = True
        socket.create_connection(self._listener.getsockname()).close()
        self._accepting.join()
        self.cut()
        for pump in self._pumps:
            pump.join()
        for end in [self._listener, *self._sockets]:
            end.close()

    def cut(self):
        hang_up(*self._sockets)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            self._sockets.append(client)
            if self._closing:
                return
            self._sockets.append(server := socket.create_connection(("127.0.0.1", self._server_port)))
            for ends in (client, server), (server, client):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pumps.append(threading.Thread(target=pump, args=ends, daemon=True))
                self._pumps[-1].start()


def pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    hang_up(source, sink)


def hang_up(*ends):
    for end in ends:
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
