"""A real HTTP/1.1 server that follows a script, and records the requests that reach it."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class HttpServer(ThreadingHTTPServer):
    """Each request takes the next answer, and the last one repeats. An answer is a status, or a function."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/"
        self.requests, self.answers = [], [200]
        self._thread = threading.Thread(target=self.serve_forever, args=(0.002,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self._thread.join()
        self.server_close()

    def answer(self, *answers):
        self.answers = list(answers)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        body, answers = self.read_body(), self.server.answers
        seen = SimpleNamespace(method=self.command, headers=self.headers, body=body, port=self.client_address[1])
        seen.path = self.path
        self.server.requests.append(seen)
        answer = answers.pop(0) if len(answers) > 1 else answers[0]
        (reply(answer) if isinstance(answer, int) else answer)(self)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = do_GET

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def log_message(self, *args):
        pass


def reply(status, body=b"body", headers=None, *, cut_after=None):
    def answer(handler):
        handler.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body[:cut_after])
        handler.close_connection |= cut_after is not None

    return answer


def lose_reply(handler):
    handler.close_connection = True


def hang(handler):
    """Until the client has gone."""
    handler.rfile.read(1)
    handler.close_connection = True


def stall(handler):
    """A 200 whose body never comes."""
    reply(200, b"", {"Content-Length": 10})(handler)
    hang(handler)
