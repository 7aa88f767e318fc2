"""The transports, sync and async, against a real server. `httpx` is each library in turn."""

import asyncio
import gzip
import io
import logging

import pytest
from aiolimiter import AsyncLimiter

import holdoff
from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.adapters.httpx.clients import assert_none_in_use, failure_of, inner_settings, web_policy
from tests.servers.http_server import hang, lose_reply, reply
from tests.servers.relay import refusing_port
from tests.support import policy

LARGE = bytes(range(256)) * 2000


def one_time_body(style):
    async def parts():
        yield b"data"

    return parts() if style == "async" else iter([b"data"])


def test_an_outage_is_ridden_out_on_one_connection(send, web, clock):
    web.answer(503, 502, 500, 200)
    assert send(web_policy(), "PUT", content=b"data").status_code == 200
    assert ([seen.body for seen in web.requests], clock.waits) == ([b"data"] * 4, [1, 2, 4])
    assert len({seen.port for seen in web.requests}) == 1


@pytest.mark.parametrize("body", [b"", b"sorry", LARGE], ids=len)
def test_giving_up_returns_the_last_response_whole_and_closes_the_others(send, web, clock, body):
    rules = []
    web.answer(reply(503, body))
    response = send(web_policy(), settings={"on_give_up": lambda _, decision: rules.append(decision.rule)})
    assert (response.status_code, response.content, len(web.requests), rules) == (503, body, 4, ["total"])
    assert response.elapsed.total_seconds() > 0


@pytest.mark.parametrize("body", [b"sorry", LARGE], ids=len)
def test_a_response_is_still_whole_when_the_policy_gives_up_after_the_wait(send, web, clock, body):
    web.answer(reply(503, body))
    response = send(web_policy(holdoff.Deadline(60)), settings={"on_retry": lambda *_: clock.advance(60)})
    assert (response.content, len(web.requests)) == (body, 1)


def test_an_error_in_a_hook_closes_the_response(send, web):
    web.answer(reply(503, LARGE))
    with pytest.raises(ZeroDivisionError):
        send(web_policy(), settings={"on_retry": lambda *_: 1 / 0})


@pytest.mark.parametrize("status", [301, 404, 409])
def test_other_responses_come_back_at_once(send, web, status):
    web.answer(status)
    assert (send(web_policy()).status_code, len(web.requests)) == (status, 1)


def test_retry_after_sets_the_wait(send, web, clock):
    date = {"Date": "Fri, 01 Jan 2021 00:00:00 GMT", "Retry-After": "Fri, 01 Jan 2021 00:00:45 GMT"}
    web.answer(reply(503, headers={"Retry-After": 7}), reply(503, headers=date), 200)
    assert (send(web_policy()).status_code, clock.waits) == (200, [7, 45])


def test_patterns_see_the_body_and_the_caller_still_gets_it(send, web, clock):
    zipped = {"Content-Encoding": "gzip"}
    web.answer(reply(403, gzip.compress(b"Slow down"), zipped), reply(403, gzip.compress(b"Go away"), zipped))
    assert (send(web_policy()).text, len(web.requests)) == ("Go away", 2)


def test_the_status_counts_even_if_the_errors_body_is_cut_or_garbled(httpx, send, web, clock):
    garbled = reply(503, b"not gzip", {"Content-Encoding": "gzip"})
    web.answer(reply(503, headers={"Retry-After": 9}, cut_after=1), garbled, reply(404, cut_after=1))
    with pytest.raises(httpx.RemoteProtocolError):
        send(web_policy())
    assert (len(web.requests), clock.waits) == (3, [9, 2])


def test_a_body_cut_midway_is_never_replayed(httpx, send, web):
    web.answer(reply(200, cut_after=2))
    with pytest.raises(httpx.RemoteProtocolError):
        send(web_policy())
    assert len(web.requests) == 1


@pytest.mark.parametrize(
    ("method", "told", "sent"),
    [
        ("GET", {}, 2),
        ("DELETE", {}, 2),
        ("POST", {}, 1),
        ("PATCH", {}, 1),
        ("POST", {"headers": {"idempotency-key": "k"}}, 2),
        ("POST", {"extensions": {"idempotent": True}}, 2),
        ("POST", {"settings": {"also_methods": "post"}}, 2),
        ("GET", {"extensions": {"idempotent": False}}, 1),
    ],
)
@pytest.mark.parametrize("trouble", [lose_reply, 503])
def test_only_an_idempotent_request_is_sent_again(httpx, send, web, clock, method, told, sent, trouble):
    web.answer(trouble, 200)
    if sent == 1 and trouble is lose_reply:
        assert failure_of(httpx.RemoteProtocolError, send, web_policy(), method, **told).rule == "not_idempotent"
    else:
        assert send(web_policy(), method, **told).status_code == (200 if sent == 2 else 503)
    assert len(web.requests) == sent


def test_any_request_is_retried_while_nothing_has_been_sent(httpx, send, style, clock):
    with refusing_port() as port:
        url = f"http://127.0.0.1:{port}/"
        gave_up = failure_of(httpx.ConnectError, send, web_policy(), "POST", url, content=one_time_body(style))
    assert (gave_up.rule, gave_up.attempts) == ("total", 4)


def test_a_consumed_body_is_never_sent_again(httpx, send, style, web):
    web.answer(lose_reply)
    gave_up = failure_of(httpx.RemoteProtocolError, send, web_policy(), "PUT", content=one_time_body(style))
    assert (gave_up.rule, [seen.body for seen in web.requests]) == ("body_consumed", [b"data"])


@pytest.mark.parametrize("seekable", [True, False])
def test_an_upload_is_sent_again_only_if_its_files_rewind(send, web, clock, seekable):
    class Pipe(io.RawIOBase):
        read = io.BytesIO(b"contents").read

    web.answer(503, 200)
    send(web_policy(), "PUT", data={"a": "b"}, files={"f": io.BytesIO(b"contents") if seekable else Pipe(), "g": b"x"})
    assert [b"contents" in seen.body for seen in web.requests] == [True] * (1 + seekable)


def test_no_retry_starts_after_the_deadline(send, web, clock):
    web.answer(503)
    assert send(web_policy(holdoff.Deadline(500), retries=99, wait=100)).status_code == 503
    assert (len(web.requests), clock.waits) == (3, [100, 200])


def test_a_spent_deadline_ends_a_hanging_request(httpx, send, web):
    web.answer(hang)
    gave_up = failure_of(httpx.TimeoutException, send, web_policy(holdoff.Deadline(0.1)), timeout=None)
    assert (gave_up.rule, gave_up.attempts) == ("deadline", 1)


def test_attempt_timeout_is_retried_whatever_the_patterns_and_ends_as_httpxs_error(httpx, send, web):
    web.answer(hang)
    gave_up = failure_of(httpx.TimeoutException, send, policy(retries=1, wait=0, attempt_timeout=0.05))
    assert (gave_up.rule, gave_up.attempts, gave_up.failure.code) == ("total", 2, "timeout:attempt")
    assert failure_of(httpx.TimeoutException, send, policy(attempt_timeout=0.1), "POST").rule == "not_idempotent"


def test_the_callers_own_timeouts_are_kept(httpx, send, web):
    web.answer(200, hang)
    assert send(policy(attempt_timeout=20)).request.extensions["timeout"]["read"] == 30
    assert failure_of(httpx.TimeoutException, send, policy(attempt_timeout=20), timeout=0.05).rule == "fatal"


def test_an_open_breaker_is_a_connect_error(httpx, send, web, clock):
    guarded = web_policy(holdoff.CircuitBreaker(min_calls=2))
    web.answer(503)
    assert send(guarded).status_code == 503
    assert (failure_of(httpx.ConnectError, send, guarded).rule, len(web.requests)) == ("breaker", 2)


def test_logs_name_the_host_and_no_more_of_the_url(send, web, clock, caplog):
    caplog.set_level(logging.INFO, "holdoff")
    web.answer(503, 200)
    send(web_policy(), url=web.url.replace("//", "//me:secret@") + "secret?secret")
    (line,) = [record.getMessage() for record in caplog.records if record.name == "holdoff"]
    assert f"GET 127.0.0.1:{web.server_port}" in line
    assert "secret" not in line


def test_cancelling_a_wait_closes_the_response(httpx, web):
    async def main():
        waiting, inner = asyncio.Event(), httpx.AsyncHTTPTransport(**inner_settings(httpx))
        transport = AsyncRetryTransport(web_policy(wait=1000), inner, on_retry=lambda *_: waiting.set())
        async with httpx.AsyncClient(transport=transport, timeout=30) as client:
            task = asyncio.create_task(client.get(web.url))
            await waiting.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert_none_in_use(inner)

    web.answer(reply(503, LARGE))
    asyncio.run(main())


def test_the_default_transport_and_a_mock_both_fit(httpx, web, clock):
    web.answer(503, 200)
    with httpx.Client(transport=RetryTransport(holdoff.load().policy("http"))) as client:
        assert client.get(web.url).status_code == 200
    statuses = [200, 503]
    mock = httpx.MockTransport(lambda request: httpx.Response(statuses.pop(), text="hi"))
    assert httpx.Client(transport=RetryTransport(web_policy(), mock)).get(web.url).status_code == 200


def test_mistakes_are_refused(httpx):
    with pytest.raises(TypeError, match="expected a Policy"):
        RetryTransport("http")
    with pytest.raises(TypeError, match="not a sync transport"):
        RetryTransport(policy(), httpx.AsyncHTTPTransport(**inner_settings(httpx)))
    with pytest.raises(TypeError, match="not an async transport"):
        AsyncRetryTransport(policy(), httpx.HTTPTransport(**inner_settings(httpx)))
    with pytest.raises(TypeError, match="only in async code"):
        RetryTransport(policy(AsyncLimiter(1)))
    with pytest.raises(ValueError, match="also_methods"):
        RetryTransport(policy(), also_methods="POST, PATCH")


def test_hooks_can_tell_which_request_failed(httpx, send, web, clock):
    web.answer(503, lose_reply, 200)
    seen = []
    send(web_policy(), settings={"on_retry": lambda last, decision: seen.append((type(last), last.request.url))})
    assert seen == [(httpx.Response, web.url), (httpx.RemoteProtocolError, web.url)]


@pytest.mark.parametrize(
    ("resend", "status", "told", "sent"),
    [
        (None, 429, {}, 2),
        ("idempotent", 429, {}, 2),
        ("idempotent", 503, {}, 1),
        ("idempotent", 503, {"settings": {"also_methods": "POST"}}, 2),
        ("idempotent", 503, {"settings": {"also_statuses": 503}}, 2),
        ("any", 503, {}, 2),
        ("any", 503, {"extensions": {"idempotent": False}}, 1),
    ],
)
def test_what_lets_a_post_be_sent_again(send, web, clock, resend, status, told, sent):
    web.answer(status, 200)
    send(holdoff.load(env={}).policy("http").replace(resend=resend), "POST", **told)
    assert len(web.requests) == sent


def test_a_consumed_body_is_not_sent_again_whatever_lets_its_request_be(send, style, web):
    web.answer(429)
    send(holdoff.load(env={}).policy("llm"), "POST", content=one_time_body(style))
    assert len(web.requests) == 1
