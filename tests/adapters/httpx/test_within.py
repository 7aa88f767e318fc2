"""`within` and closing, at a real server."""

import asyncio
import contextlib

import pytest

import holdoff
from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.adapters.httpx.clients import failure_of, web_policy
from tests.servers.http_server import hang, reply


def test_it_caps_the_wait_for_an_answer(send, httpx, web):
    web.answer(hang)
    with holdoff.within(0.1):
        assert failure_of(httpx.TimeoutException, send, web_policy(), timeout=None).rule == "within"


def test_it_caps_the_wait_for_a_body(send, httpx, web, clock):
    def stall(handler):
        reply(200, b"", {"Content-Length": 10})(handler)
        hang(handler)

    web.answer(stall)
    with holdoff.within(0.2), pytest.raises(httpx.ReadTimeout):
        send(web_policy(), timeout=None)


def test_it_ends_a_body_that_trickles_in(httpx, style, web, clock):
    def read():
        transport = RetryTransport(web_policy(), httpx.HTTPTransport(verify=False))
        with httpx.Client(transport=transport) as client, client.stream("GET", web.url) as response:
            for _ in response.iter_raw():
                clock.advance(40)

    async def read_async():
        transport = AsyncRetryTransport(web_policy(), httpx.AsyncHTTPTransport(verify=False))
        async with httpx.AsyncClient(transport=transport) as client, client.stream("GET", web.url) as response:
            async for _ in response.aiter_raw():
                clock.advance(40)

    web.answer(reply(200, bytes(1_000_000)))
    with holdoff.within(60), pytest.raises(httpx.ReadTimeout, match="did not arrive within 1m"):
        read() if style == "sync" else asyncio.run(read_async())
    assert clock.now() == 80


def test_nothing_is_sent_once_it_has_run_out(send, httpx, web):
    with holdoff.within(0):
        gave_up = failure_of(httpx.TimeoutException, send, web_policy())
    assert (gave_up.rule, gave_up.attempts, web.requests) == ("within", 0, [])


def test_a_closed_transport_serves_another_client(httpx, web, clock):
    transport = RetryTransport(web_policy(), httpx.HTTPTransport(verify=False))
    for _ in range(2):
        web.answer(503, 200)
        with httpx.Client(transport=transport) as client:
            assert client.get(web.url).status_code == 200


@pytest.mark.parametrize(("others", "status"), [(0, 503), (1, 200)])
def test_waits_end_when_the_last_client_that_shares_a_transport_is_left(httpx, web, clock, others, status):
    stack = contextlib.ExitStack()
    transport = RetryTransport(web_policy(), httpx.HTTPTransport(verify=False), on_retry=lambda *_: stack.close())
    web.answer(503, 200)
    with httpx.Client(transport=transport) if others else contextlib.nullcontext():
        assert stack.enter_context(httpx.Client(transport=transport)).get(web.url).status_code == status
