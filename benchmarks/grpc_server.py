"""A gRPC server on loopback, in a child process so that its processor time is not counted."""

import contextlib
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

SERVICE = "bench.Counter"
METHOD = f"/{SERVICE}/Count"
# The requests. An answer is the number of attempts that the server has seen.
SUCCEED, FAIL, FAIL_ONCE = b"succeed", b"fail", b"fail once"
REASON = "the server is restarting"


@contextlib.contextmanager
def running():
    """Start the server, and give its address. It stops when its standard input closes."""
    with subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield f"127.0.0.1:{int(child.stdout.readline())}"


def serve():
    attempts, is_first_try = itertools.count(1), itertools.cycle([True, False])

    def count(request, context):
        seen = next(attempts)
        if request == FAIL or (request == FAIL_ONCE and next(is_first_try)):
            context.abort(grpc.StatusCode.UNAVAILABLE, REASON)
        return b"%d" % seen

    handler = grpc.method_handlers_generic_handler(SERVICE, {"Count": grpc.unary_unary_rpc_method_handler(count)})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(grace=1).wait()


if __name__ == "__main__":
    serve()
