"""A unary call to a real server, through `retrying_channel` and through grpcio with its own retries on."""

import contextlib
import functools
import json

import grpc

import holdoff
from benchmarks import grpc_server
from benchmarks.batches import LOOP, MODES, repeat
from benchmarks.grpc_server import FAIL, FAIL_ONCE, METHOD, SERVICE, SUCCEED
from benchmarks.measuring import duel
from holdoff.adapters.grpc import retrying_channel

CALLS, ROUNDS_FOR_ONE = 50, 5  # two processes make more noise, so there are more rounds, and shorter ones
RETRY_POLICY = {  # as the shipped `grpc` policy
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": "5s",
    "backoffMultiplier": 2,
    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
}
SERVICE_CONFIG = json.dumps({"methodConfig": [{"name": [{"service": SERVICE}], "retryPolicy": RETRY_POLICY}]})
OWN_RETRIES = [("grpc.enable_retries", 1), ("grpc.service_config", SERVICE_CONFIG)]


@contextlib.contextmanager
def connected(address, mode, policy=None, options=()):
    """The server's method, on a channel of its own that is under `policy` if there is one."""
    open_channel = grpc.insecure_channel if mode == "sync" else grpc.aio.insecure_channel
    if policy is not None:
        open_channel = functools.partial(retrying_channel, policy, open_channel)

    async def open_on_loop():  # an aio channel belongs to the loop that opened it
        return open_channel(address, options=[("grpc.enable_http_proxy", 0), *options])

    channel = LOOP.run_until_complete(open_on_loop())
    try:
        yield channel.unary_unary(METHOD)
    finally:
        closing = channel.close()
        if mode == "async":
            LOOP.run_until_complete(closing)


def real_errors():
    """The UNAVAILABLE that grpcio raises in each mode."""
    errors = {}
    with grpc_server.running() as address:
        for mode in MODES:
            with connected(address, mode) as method:
                try:
                    repeat(method, FAIL, mode, 1)
                except grpc.RpcError as error:
                    errors[mode] = error
            assert errors[mode].details() == grpc_server.REASON
    return errors


def batch(method, mode):
    def attempts_seen(request, calls):
        return int(repeat(method, request, mode, calls)[0])

    before = attempts_seen(SUCCEED, 1)
    assert attempts_seen(FAIL_ONCE, 1) - before == 2, "retries are off"

    def run():
        before = attempts_seen(SUCCEED, 1)
        assert attempts_seen(SUCCEED, CALLS) - before == CALLS
        return 1 + CALLS

    return run


def measure(rounds):
    policy = holdoff.load(env={}).policy("grpc")
    with grpc_server.running() as address, contextlib.ExitStack() as channels:

        def contenders(mode):
            return {
                "holdoff": batch(channels.enter_context(connected(address, mode, policy)), mode),
                "grpcio": batch(channels.enter_context(connected(address, mode, options=OWN_RETRIES)), mode),
            }

        return duel("unary gRPC call", 1.1, contenders, rounds * ROUNDS_FOR_ONE)
