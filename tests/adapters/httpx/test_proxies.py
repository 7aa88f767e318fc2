"""The web server plays the proxy. It opens no tunnel, and passes nothing on."""

import warnings

import pytest

from holdoff.adapters.httpx import AsyncRetryTransport, RetryTransport
from tests.adapters.httpx.clients import failure_of, web_policy


@pytest.fixture
def make(httpx, style):
    """Makes a client, with the retrying transport as `transport=` or mounted. Returns the warnings."""

    def make(mount=None, has_sender=False, **settings):
        client, retrying = (
            (httpx.Client, RetryTransport) if style == "sync" else (httpx.AsyncClient, AsyncRetryTransport)
        )
        transport = retrying(web_policy(), httpx.MockTransport(print) if has_sender else None)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            client(verify=False, **{"mounts": {mount: transport}} if mount else {"transport": transport}, **settings)
        assert all(warning.filename == __file__ for warning in caught)
        return [str(warning.message) for warning in caught]

    return make


@pytest.fixture
def variable(monkeypatch, web):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("HTTPS_PROXY", web.url.replace("//", "//me:secret@"))


def test_a_proxys_refusal_of_a_tunnel_means_that_nothing_was_sent(httpx, send, web, clock):
    web.answer(503)
    url = web.url.replace("http:", "https:")
    gave_up = failure_of(httpx.ProxyError, send, web_policy(), "POST", url, proxy=web.url, content=b"order")
    assert (gave_up.rule, [seen.method for seen in web.requests]) == ("total", ["CONNECT"] * 4)


def test_requests_through_the_senders_proxy_are_retried(send, web, clock):
    web.answer(503, 200)
    assert send(web_policy(), url=f"{web.url}page", proxy=web.url).status_code == 200
    assert [seen.path for seen in web.requests] == [f"{web.url}page"] * 2


def test_a_clients_proxy_that_goes_round_the_transport_is_warned_of(make, web):
    (warning,) = make(has_sender=True, proxy=web.url)
    assert "proxy= goes round the retrying transport" in warning
    assert "HTTPTransport(proxy=...)" in warning


def test_a_proxy_variable_that_is_not_used_is_warned_of_without_its_value(make, variable):
    (warning,) = make()
    assert ("HTTPS_PROXY is not used" in warning, "secret" in warning) == (True, False)


def test_a_proxy_variable_that_goes_round_a_mounted_transport_is_warned_of(make, variable):
    (warning,) = make("all://", has_sender=True)
    assert "HTTPS_PROXY goes round" in warning


def test_there_is_no_warning_when_the_choice_is_plain(make, variable, monkeypatch):
    assert make(has_sender=True) == make("https://", has_sender=True) == make(trust_env=False) == []
    monkeypatch.setenv("no_proxy", "*")
    assert make() == []


@pytest.mark.filterwarnings("error")
def test_other_clients_are_as_they_were(httpx, web, variable):
    RetryTransport(web_policy(), httpx.MockTransport(print))
    with httpx.Client(proxy=web.url, verify=False) as client:
        assert client.get(f"{web.url}page").status_code == 200
    assert [seen.path for seen in web.requests] == [f"{web.url}page"]
