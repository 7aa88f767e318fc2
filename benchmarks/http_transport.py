"""A 200 through a retrying httpx transport. It is called directly, since a client's cost would hide its own."""

import httpx
import httpx_retries

import holdoff
from benchmarks.batches import repeat
from benchmarks.measuring import duel
from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport

CALLS = 1000


class InMemory(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Answers as a real transport does, with a new response whose body is still unread."""

    answered = 0

    def handle_request(self, request):
        self.answered += 1
        return httpx.Response(200, stream=httpx.ByteStream(b"ok"))

    async def handle_async_request(self, request):
        return self.handle_request(request)


def batch(transport, inner, mode):
    send = transport.handle_request if mode == "sync" else transport.handle_async_request
    request = httpx.Request("GET", "http://localhost/items", extensions={"timeout": httpx.Timeout(5).as_dict()})

    def run():
        before = inner.answered
        response, _ = repeat(send, request, mode, CALLS)
        assert (response.status_code, response.read(), inner.answered - before) == (200, b"ok", CALLS)
        return CALLS

    return run


def contenders(mode):
    inner, ours = InMemory(), RetryTransport if mode == "sync" else AsyncRetryTransport
    retry = httpx_retries.Retry(
        total=3, backoff_factor=0.5, max_backoff_wait=8, status_forcelist=[408, 429, 500, 502, 503, 504]
    )
    return {
        "holdoff": batch(ours(holdoff.load(env={}).policy("http"), inner), inner, mode),
        "httpx-retries": batch(httpx_retries.RetryTransport(inner, retry), inner, mode),
    }


def measure(rounds):
    return duel("200 through the httpx transport", 1.1, contenders, rounds)
