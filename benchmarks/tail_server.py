"""A gRPC server with a slow tail, on loopback in a child process. Each answer is the number of sends so far."""

import asyncio
import contextlib
import random
import subprocess
import sys

import grpc

METHOD = "/bench.Tail/Get"
SLOW, SLOW_BY = 0.015, (20, 100)


def draw(rng, median, deviation):
    """How long one send takes."""
    return median * rng.lognormvariate(0, deviation) * (rng.uniform(*SLOW_BY) if rng.random() < SLOW else 1)


@contextlib.contextmanager
def running(seed):
    """Start the server, and give its address. It stops when its standard input closes."""
    command = [sys.executable, __file__, str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield f"127.0.0.1:{int(child.stdout.readline())}"


async def serve(seed):
    rng, sends = random.Random(seed), 0

    async def get(request, context):
        nonlocal sends
        sends += 1
        await asyncio.sleep(draw(rng, 0.1, 0.25))
        return b"%d" % sends

    handlers = {"Get": grpc.unary_unary_rpc_method_handler(get)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench.Tail", handlers)])
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
