"""A response's body, which each real client quotes in its own way, reaches no record or log."""

import json

import httpx2
import openai
import pytest

import holdoff
from holdoff.adapters.httpx import RetryTransport
from holdoff.core.masking import described
from tests.servers.http_server import reply
from tests.support import policy
from tests.systems.clients.faults import JSON, Target
from tests.systems.clients.http_clients import CHAT, CLIENTS

ECHO = "cannot save hunter2"
BODY = json.dumps({"message": ECHO, "error": {"message": ECHO, "type": "invalid"}}).encode()


def refusal(web, client):
    web.answer(reply(400, BODY, JSON))
    with pytest.raises(Exception) as raised:  # noqa: PT011
        CLIENTS[client](Target(web.url.rstrip("/")))
    return raised.value


@pytest.mark.parametrize("client", CLIENTS)
def test_a_body_is_neither_stored_nor_logged(web, client, caplog):
    tracker = holdoff.Tracker(policy())
    tracker.failed("key", refusal(web, client))
    for text in (tracker.state("key").to_json(), caplog.text):
        assert "http:400" in text
        assert "hunter2" not in text


@pytest.mark.parametrize("client", CLIENTS)
def test_a_body_is_not_logged_with_a_hooks_error(web, client):
    assert "hunter2" not in described(refusal(web, client))


@pytest.mark.parametrize("client", ["openai", "kubernetes", "kubernetes_asyncio"])
def test_a_body_is_masked_where_another_error_quotes_the_clients(web, client):
    error = RuntimeError(f"could not sync: {refusal(web, client)}")
    assert "hunter2" in str(error)
    assert "hunter2" not in described(error)


def test_why_finds_a_transports_give_up_under_the_sdks_error(clock):
    def refuse(request):
        raise httpx2.ConnectError("refused") from ConnectionRefusedError()

    transport = RetryTransport(holdoff.load(env={}).policy("llm"), httpx2.MockTransport(refuse))
    settings = {"api_key": "made-up", "base_url": "http://127.0.0.1/v1", "max_retries": 0}
    client = openai.OpenAI(**settings, http_client=httpx2.Client(transport=transport))
    with client, pytest.raises(openai.APIConnectionError) as raised:
        client.chat.completions.create(**CHAT)
    assert holdoff.why(raised.value).policy == "llm"
