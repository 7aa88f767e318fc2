"""Which requests the async transport hedges, and that it closes every response but the caller's."""

import asyncio
import io
import itertools

import pytest

from holdoff import Hedge
from holdoff.adapters.httpx import AsyncRetryTransport
from tests.adapters.httpx.clients import assert_none_in_use, web_policy
from tests.servers.http_server import hang, reply
from tests.support import virtual


def scripted(httpx, *script, **settings):
    """A client whose sends each take the next `(seconds, status)`, and the bodies of their responses."""

    class Body(httpx.AsyncByteStream):
        is_open = True

        def __init__(self, request):
            self.request = request

        async def __aiter__(self):
            yield b"%d" % bodies.index(self)

        async def aclose(self):
            await asyncio.sleep(0)
            self.is_open = False

    class Inner(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            seconds, status = script[min(len(requests), len(script) - 1)]
            requests.append(request)
            await asyncio.sleep(seconds)
            bodies.append(body := Body(request))
            return httpx.Response(status, stream=body)

    requests, bodies = [], []
    transport = AsyncRetryTransport(web_policy(Hedge(1), attempt_timeout=20), Inner(), **settings)
    return httpx.AsyncClient(transport=transport, base_url="http://service.test"), requests, bodies


async def chunks():
    yield b"once"


@pytest.mark.parametrize(
    ("method", "given", "sends"),
    [
        ("GET", dict, 2),
        ("PUT", lambda: {"content": b"body"}, 2),
        ("PUT", lambda: {"data": {"a": "b"}, "files": {"file": b"bytes"}}, 2),
        ("POST", lambda: {"headers": {"Idempotency-Key": "1"}}, 2),
        ("POST", dict, 1),
        ("GET", lambda: {"extensions": {"idempotent": False}}, 1),
        ("PUT", lambda: {"content": chunks()}, 1),
        ("PUT", lambda: {"files": {"file": io.BytesIO(b"file")}}, 1),
    ],
)
@virtual
async def test_only_what_is_safe_to_send_twice_at_once_is_hedged(clock, httpx, method, given, sends):
    client, requests, _ = scripted(httpx, (5, 200))
    assert ((await client.request(method, "/", **given())).status_code, len(requests)) == (200, sends)


@pytest.mark.parametrize(
    ("script", "status", "sends"),
    [
        ([(2, 200), (1, 200)], 200, 2),  # both answer in one turn of the loop
        ([(2, 503), (2, 200)], 200, 2),
        ([(3, 200), (0, 422)], 200, 2),
        ([(3, 404), (0, 503)], 404, 2),
        ([(2, 503), (2, 503), (0, 200)], 200, 3),
    ],
)
@virtual
async def test_the_caller_gets_the_only_open_response(clock, httpx, script, status, sends):
    client, requests, bodies = scripted(httpx, *script)
    request = client.build_request("GET", "/", timeout=60)
    response = await client.send(request, stream=True)
    assert (response.status_code, len(requests), response.request) == (status, sends, request)
    mine = bodies[int(await anext(response.aiter_raw()))]
    assert [body for body in bodies if body.is_open and body is not mine] == []
    assert mine.request.extensions["timeout"]["read"] == 60  # not the attempt's, for the body


@virtual
async def test_a_cancel_at_any_turn_leaves_no_response_open(clock, httpx):
    for turns in itertools.count():
        client, _, bodies = scripted(httpx, (2, 200), (1, 200))
        call = asyncio.create_task(client.send(client.build_request("GET", "/"), stream=True))
        await asyncio.sleep(1.5)
        clock.advance(1)
        for _ in range(turns):
            await asyncio.sleep(0)
        if not call.cancel():
            break
        await asyncio.wait([call])
        assert (call.cancelled(), [body for body in bodies if body.is_open]) == (True, [])
    assert (len(bodies), turns > 3) == (2, True)


@virtual
async def test_each_send_is_signed_and_read_for_itself(clock, httpx):
    signatures, read = itertools.count(), []

    def sign(request):
        request.headers["Signature"] = str(next(signatures))
        return request

    def reject_the_first(response):
        read.append(response.content)
        return response.content == b"0"

    client, requests, _ = scripted(httpx, (3, 200), (0, 200), auth=sign, read_result=reject_the_first)
    assert ((await client.get("/")).content, read) == (b"1", [b"0", b"1"])
    assert [request.headers["Signature"] for request in requests] == ["0", "1"]


def test_the_losers_connection_is_closed(httpx, web):
    async def get():
        inner = httpx.AsyncHTTPTransport(verify=False)
        async with httpx.AsyncClient(transport=AsyncRetryTransport(web_policy(Hedge(0.02)), inner)) as client:
            assert (await client.get(web.url, timeout=30)).content == b"quick"
            assert_none_in_use(inner)

    web.answer(hang, reply(200, b"quick"))
    asyncio.run(get())
    assert len(web.requests) == 2
