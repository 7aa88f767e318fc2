"""The recipes that need only a server on loopback. The others are in tests/systems, under clients and valkey."""

import json

import httpx
import pytest

from tests.servers.http_server import lose_reply, reply
from tests.support import recipe

pytestmark = pytest.mark.slow  # each request loads the certificates


def says(**body):
    return reply(200, json.dumps(body).encode())


def test_polling_outlasts_more_waits_than_a_request_has_retries(web, clock):
    web.answer(*[says(state="running"), 503] * 4, says(state="done"))
    assert (recipe("polling").wait_for(web.url), len(web.requests)) == ({"state": "done"}, 9)


def test_polling_ends_at_its_deadline_with_the_last_answer(web, clock):
    web.answer(reply(503, headers={"Retry-After": "50"}), says(state="running"))
    assert recipe("polling").wait_for(web.url) == {"state": "running"}
    assert 570 <= clock.now() <= 600


def test_polling_does_not_multiply_the_retries_of_a_request(web, clock):
    web.answer(503)
    with pytest.raises(httpx.HTTPStatusError):
        recipe("polling").wait_for(web.url)
    assert len(web.requests) == 4


def test_each_page_has_its_own_retries_and_comes_once(web, clock):
    web.answer(503, 503, says(items=[1, 2], next=f"{web.url}2"), lose_reply, 502, says(items=[3]))
    assert list(recipe("pagination").all_items(web.url)) == [1, 2, 3]
    assert [request.path for request in web.requests] == ["/"] * 3 + ["/2"] * 3
