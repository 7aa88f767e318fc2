"""A real server stalls and is released, on the real clock, under threads that call it through httpx."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

import holdoff
from holdoff.adapters.httpx import RetryTransport
from tests.servers.http_server import HttpServer, reply

WORK, TICK = 0.05, 0.1  # seconds for each request, and between calls: half the capacity, or twice it with retries
TIME_OUT, BACKLOG = 1.0, 40  # a full backlog takes twice the time-out
STALL, LEAST, MOST, STREAK = 50, 80, 600, 20  # calls: in the stall, watched after it, and that show a recovery


class Service:
    """Does one request at a time, in order, even if its caller has left. It starts stalled."""

    def __init__(self, worker):
        self.released, self.work = threading.Event(), WORK
        self._worker, self._room = worker, threading.Semaphore(BACKLOG)

    def __call__(self, handler):
        if accepted := self._room.acquire(blocking=False):
            self._worker.submit(self._serve).result()
        reply(200 if accepted else 503)(handler)

    def _serve(self):
        self.released.wait()
        time.sleep(self.work)
        self._room.release()


class Callers:
    def __init__(self, client, threads, server, service):
        self.server, self.service, self.calls = server, service, []
        self._client, self._threads = client, threads

    def call(self):
        self.calls.append(self._threads.submit(self._client.get, self.server.url))

    def successes(self):
        """For each call since the stall, whether it has succeeded by now."""
        return [call.done() and not call.exception() and call.result().is_success for call in self.calls[STALL:]]

    def have_recovered(self):
        successes = self.successes()
        return any(all(successes[end - STREAK : end]) for end in range(STREAK, len(successes) + 1))


@contextmanager
def calling(**settings):
    policy = holdoff.load({"policy": {"api": {"extends": "http", **settings}}}, env={}).policy("api")
    transport = RetryTransport(policy, httpx.HTTPTransport(limits=httpx.Limits(max_connections=None)))
    with ExitStack() as stack:
        service = Service(stack.enter_context(ThreadPoolExecutor(1)))
        server = stack.enter_context(HttpServer())
        server.socket.listen(1000)
        server.answer(service)
        client = stack.enter_context(httpx.Client(transport=transport, timeout=TIME_OUT, trust_env=False))
        threads = stack.enter_context(ThreadPoolExecutor(STALL + MOST))
        try:
            yield Callers(client, threads, server, service)
        finally:  # so that the calls that are left end soon
            service.work = 0
            service.released.set()


@pytest.mark.slow
def test_after_a_stall_the_default_recovers_and_plain_retries_keep_the_server_down():
    with calling() as default, calling(budget=False) as plain:
        began = time.monotonic()
        for tick in range(STALL + MOST):
            time.sleep(max(0.0, began + tick * TICK - time.monotonic()))
            for callers in (default, plain):
                if tick == STALL:
                    callers.service.released.set()
                callers.call()
            if tick >= STALL + LEAST and default.have_recovered():
                break

        assert default.have_recovered()
        assert sum(plain.successes()) < len(plain.successes()) / 4
        assert len(plain.server.requests) > 1.5 * len(default.server.requests)
