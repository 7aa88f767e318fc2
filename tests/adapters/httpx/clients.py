"""What the tests of the transports share."""

import httpx
import httpx2
import pytest

import holdoff
from tests.support import policy


def inner_settings(library):
    """With one connection, a response that is left open blocks the next attempt. Loading certificates is slow."""
    return {"verify": False, "limits": library.Limits(max_connections=1)}


def web_policy(*parts, **options):
    transient = ["http:5xx", "http:429", "http:403 ~ slow down", httpx.TransportError, httpx2.TransportError]
    return policy(holdoff.Classify(transient=transient, success="http:409"), *parts, **options)


def assert_none_in_use(transport):
    assert all(connection.is_idle() or connection.is_closed() for connection in transport._pool.connections)


def failure_of(kind, send, *args, **kwargs):
    with pytest.raises(kind) as caught:
        send(*args, **kwargs)
    return holdoff.why(caught.value)
