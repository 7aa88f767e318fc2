"""What only aiohttp has."""

import asyncio
import threading

import aiohttp
import pytest

import holdoff
from holdoff.adapters.aiohttp import RetryMiddleware
from tests.adapters.http.clients import PATIENCE, web_policy
from tests.servers.http_server import Handler, hang, lose_reply, reply


def run(use, *middlewares, **settings):
    async def main():
        async with aiohttp.ClientSession(
            middlewares=middlewares or [RetryMiddleware(web_policy())], **settings
        ) as session:
            return await use(session)

    return asyncio.run(main())


def getting(url):
    async def get(session):
        async with session.get(url) as response:
            return response.status, await response.read()

    return get


@pytest.mark.parametrize("trouble", [hang, 503], ids=["in an attempt", "in a wait"])
def test_the_total_timeout_ends_all_attempts(web, trouble):
    async def count(request, handler):
        attempts.append(request)
        return await handler(request)

    web.answer(trouble)
    attempts, middleware = [], RetryMiddleware(web_policy(wait=0 if trouble is hang else 1000))
    with pytest.raises(TimeoutError):
        run(getting(web.url), middleware, count, timeout=aiohttp.ClientTimeout(total=0.05))
    assert len(attempts) == 1


def test_a_later_middleware_signs_each_attempt(web, clock):
    async def sign(request, handler):
        request.headers["Authorization"] = f"token {len(web.requests)}"
        return await handler(request)

    web.answer(503, 200)
    run(getting(web.url), RetryMiddleware(web_policy()), sign)
    assert [seen.headers["Authorization"] for seen in web.requests] == ["token 0", "token 1"]


def test_the_answer_to_a_digest_challenge_is_retried(web, clock):
    web.answer(reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'}), 503, 200)
    assert run(getting(web.url), RetryMiddleware(web_policy()), aiohttp.DigestAuthMiddleware("me", "word"))[0] == 200


def test_an_earlier_middleware_may_send_again_after_a_lost_connection(web, clock):
    async def twice(request, handler):
        with pytest.raises(aiohttp.ServerDisconnectedError):
            await handler(request)
        return await handler(request)

    web.answer(lose_reply, 200)
    assert run(getting(web.url), twice, RetryMiddleware(web_policy(retries=0)))[0] == 200


def test_a_request_that_was_turned_away_before_its_body_expects_100_again(web, clock, monkeypatch):
    def turn_away_once(handler):
        monkeypatch.setattr(Handler, "handle_expect_100", usual)
        reply(503, headers={"Connection": "close"})(handler)
        handler.close_connection = True

    async def put(session):
        async with session.put(web.url, data=b"data", expect100=True) as response:
            return response.status

    usual = Handler.handle_expect_100
    monkeypatch.setattr(Handler, "handle_expect_100", turn_away_once)
    assert (run(put), clock.waits, [seen.body for seen in web.requests]) == (200, [1], [b"data"])


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_an_errors_body_is_whole_with_the_smallest_buffer(web, clock):
    web.answer(reply(503, body := bytes(200_000)))
    assert run(getting(web.url), read_bufsize=16) == (503, body)


def test_within_lets_go_of_a_body_once_its_block_is_left(web, clock):
    async def get(session):
        with holdoff.within(60):
            response = await session.get(web.url)
        while clock.now() < 60:  # its timer has yet to ring
            await asyncio.sleep(0.01)
        is_late.set()
        return await response.read()

    def slowly(handler):
        clock.advance(59.99)
        reply(200, b"", {"Content-Length": 4})(handler)
        is_late.wait(PATIENCE)
        handler.wfile.write(b"late")

    is_late = threading.Event()
    web.answer(slowly)
    assert run(get) == b"late"


def test_cancelling_a_wait_closes_the_response(web):
    async def cancel(session):
        task = asyncio.create_task(getting(web.url)(session))
        response = await waiting.get()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), response.closed

    waiting = asyncio.Queue()
    web.answer(reply(503, bytes(2_000_000)))
    assert run(cancel, RetryMiddleware(web_policy(wait=1000), on_retry=lambda last, _: waiting.put(last))) == (
        True,
        True,
    )


def test_a_hedge_is_refused():
    with pytest.raises(TypeError, match="cannot hedge"):
        RetryMiddleware(web_policy(holdoff.Hedge(0.1)))
