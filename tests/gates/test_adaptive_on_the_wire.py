"""Each adaptive gate beside no gate, against a real HTTP server on loopback and on the real clock.

They compare counts that the server keeps, with wide margins, so a busy machine does not decide them.
"""

import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import holdoff
from holdoff.adapters.httpx import RetryTransport
from tests.servers.http_server import HttpServer, reply

pytestmark = pytest.mark.slow

WORKERS = 24


class RoomyServer(HttpServer):
    request_queue_size = WORKERS


def send(requests, answer, *gates):
    rules = holdoff.Classify(throttled="http:429"), holdoff.TotalLimit(1000), holdoff.Backoff(0.02, max=0.05)
    transport = RetryTransport(holdoff.Policy(*rules, *gates), httpx.HTTPTransport(verify=False))
    with RoomyServer() as server, httpx.Client(transport=transport, timeout=30) as client:
        server.answer(answer)
        with ThreadPoolExecutor(WORKERS) as pool:
            assert set(pool.map(lambda _: client.get(server.url).status_code, range(requests))) == {200}


class Quota:
    """A bucket of 20 a second."""

    def __init__(self):
        self.bucket, self.refused = holdoff.TokenBucket(20, 20), 0

    def __call__(self, handler):
        allowed = self.bucket.try_acquire()
        self.refused += not allowed
        reply(200 if allowed else 429)(handler)


class Slots:
    """Two slots behind a queue, and calls of 80 ms: long enough that the client is never what holds them up."""

    def __init__(self):
        self.slots, self.inside, self.crowds = ThreadPoolExecutor(2), set(), []

    def __call__(self, handler):
        self.inside.add(thread := threading.get_ident())
        self.crowds.append(len(self.inside))
        self.slots.submit(time.sleep, 0.08).result()
        self.inside.discard(thread)
        reply(200)(handler)


def test_an_adaptive_rate_is_refused_far_less():
    plain, adaptive, gate = Quota(), Quota(), holdoff.AdaptiveRate()
    send(70, plain)
    send(70, adaptive, gate)
    assert adaptive.refused < plain.refused / 3
    assert gate.limit < 80


def test_adaptive_concurrency_keeps_the_queue_short():
    plain, adaptive = Slots(), Slots()
    with plain.slots, adaptive.slots:
        send(100, plain)
        send(150, adaptive, holdoff.AdaptiveConcurrency())
    assert 2 <= statistics.median(adaptive.crowds) < min(WORKERS / 2, statistics.median(plain.crowds))
