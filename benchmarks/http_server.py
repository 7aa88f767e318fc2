"""An HTTP server on loopback, in a child process so that its processor time is not counted.

Each answer counts the requests that the server has seen, in a form that DynamoDB's `Scan` could have.
"""

import contextlib
import itertools
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SUCCEED, FAIL_ONCE = "succeed", "fail-once"  # in a request's path or body


@contextlib.contextmanager
def running():
    """Start the server, and give its URL. It stops when its standard input closes."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield f"http://127.0.0.1:{int(child.stdout.readline())}/"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    counts, is_first_try = itertools.count(1), itertools.cycle([True, False])

    def do_GET(self):
        request = self.path + self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        status = 503 if FAIL_ONCE in request and next(self.is_first_try) else 200
        body = b'{"Count": %d}' % next(self.counts)
        self.wfile.write(b"HTTP/1.1 %d Status\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    do_POST = do_GET


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
