"""A gRPC server on loopback, in a child process so that its processor time is not counted.

Each answer is the number of attempts that the server has seen.
"""

import asyncio
import contextlib
import itertools
import random
import subprocess
import sys

import grpc

SERVICE = "bench.Counter"
METHOD = f"/{SERVICE}/Count"
SUCCEED, FAIL, FAIL_ONCE, TAKE_TIME = b"succeed", b"fail", b"fail once", b"take time"  # the requests
REASON = "the server is restarting"
SLOW, SLOW_BY = 0.015, (20, 100)


def latency(rng, median, deviation):
    """How long one attempt takes at a server with a slow tail."""
    return median * rng.lognormvariate(0, deviation) * (rng.uniform(*SLOW_BY) if rng.random() < SLOW else 1)


@contextlib.contextmanager
def running(seed=0):
    """Start the server, and give its address. It stops when its standard input closes."""
    command = [sys.executable, __file__, str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield f"127.0.0.1:{int(child.stdout.readline())}"


async def serve(seed):
    rng, attempts, is_first_try = random.Random(seed), 0, itertools.cycle([True, False])

    async def count(request, context):
        nonlocal attempts
        attempts += 1
        if request == FAIL or (request == FAIL_ONCE and next(is_first_try)):
            await context.abort(grpc.StatusCode.UNAVAILABLE, REASON)
        if request == TAKE_TIME:
            await asyncio.sleep(latency(rng, 0.1, 0.25))
        return b"%d" % attempts

    handlers = {"Count": grpc.unary_unary_rpc_method_handler(count)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(port, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(grace=1)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
