"""What only requests has."""

import gzip
import io
import pickle
import threading

import pytest
import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

import holdoff
from holdoff.adapters.requests import RetryAdapter
from tests.adapters.http.clients import PATIENCE, web_policy
from tests.adapters.httpx.clients import failure_of
from tests.servers.http_server import HttpServer, hang, reply


def session_of(*args, **settings):
    session = requests.Session()
    session.mount("http://", RetryAdapter(*args or [web_policy()], **settings))
    return session


def test_the_raw_body_of_an_error_is_as_it_came_and_its_cookies_are_kept(web):
    web.answer(reply(404, zipped := gzip.compress(b"gone"), {"Content-Encoding": "gzip", "Set-Cookie": "a=b"}))
    with session_of() as session:
        assert (session.get(web.url, stream=True).raw.read(), session.cookies["a"]) == (zipped, "b")


def test_an_error_that_comes_in_chunks_is_read(web, clock):
    def in_chunks(handler):
        handler.wfile.write(
            b"HTTP/1.1 403 No\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nslow\r\n5\r\n down\r\n0\r\n\r\n"
        )

    web.answer(in_chunks)
    with session_of() as session:
        assert (session.get(web.url).text, len(web.requests)) == ("slow down", 4)


def test_the_answer_to_a_digest_challenge_is_retried(web, clock):
    web.answer(reply(401, headers={"WWW-Authenticate": 'Digest realm="r", nonce="n"'}), 503, 200)
    with session_of() as session:
        assert session.put(web.url, io.BytesIO(b"data"), auth=requests.auth.HTTPDigestAuth("me", "word")).ok
    sent = [("Authorization" in seen.headers, seen.body) for seen in web.requests]
    assert sent == [(False, b"data"), (True, b"data"), (True, b"data")]


def test_the_proxy_variables_are_followed(web, clock, monkeypatch):
    monkeypatch.delenv("no_proxy")
    with HttpServer() as proxy, session_of() as session:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        proxy.answer(503, 200)
        assert (session.get(web.url).ok, len(proxy.requests), web.requests) == (True, 2, [])


@pytest.mark.parametrize("timeout", [(PATIENCE, None), urllib3.Timeout(), urllib3.Timeout(total=1000)], ids=repr)
def test_every_form_of_timeout_is_capped(web, timeout):
    web.answer(hang)
    with session_of(web_policy(retries=0, attempt_timeout=0.03)) as session:
        assert failure_of(requests.Timeout, session.get, web.url, timeout=timeout).failure.code == "timeout:attempt"


def test_the_callers_own_timeout_applies_again_to_a_streamed_body(web):
    has_begun = threading.Event()
    web.answer(lambda h: (reply(200, b"", {"Content-Length": 4})(h), has_begun.wait(PATIENCE), h.wfile.write(b"late")))
    with session_of(web_policy(attempt_timeout=PATIENCE)) as session:
        response = session.get(web.url, stream=True, timeout=1000)
        socket = response.raw.connection.sock
        has_begun.set()
        assert (response.content, socket.gettimeout()) == (b"late", 1000)


def test_within_ends_a_body_that_trickles_in(web, clock):
    def read(response):
        for _ in response.iter_content(300_000):  # more than a socket's file can have buffered
            clock.advance(40)

    web.answer(reply(200, bytes(1_000_000)))
    with session_of() as session, holdoff.within(60), pytest.raises(requests.ConnectionError, match="timed out"):
        read(session.get(web.url, stream=True))
    assert clock.now() == 80


def test_a_session_can_be_used_after_closing_and_pickling(web, clock):
    with session_of() as session:
        session.get(web.url)
    for each in session, pickle.loads(pickle.dumps(session)):
        web.answer(503, 200)
        with each:
            assert each.get(web.url).ok


def test_an_adapter_that_makes_its_own_responses_fits(clock):
    class Canned(BaseAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.status_code, response.request, response._content = statuses.pop(0), request, b"slow down"
            return response

    statuses = [403, 200]
    assert session_of(web_policy(), Canned()).get("http://localhost/").status_code == 200


@pytest.mark.parametrize(
    "adapter", [HTTPAdapter, HTTPAdapter(max_retries=2), HTTPAdapter(max_retries=urllib3.Retry(None, connect=2))]
)
def test_an_adapter_with_retries_of_its_own_is_refused(adapter):
    with pytest.raises((TypeError, ValueError), match=r"^adapter: "):
        RetryAdapter(web_policy(), adapter)
