import asyncio
import functools
import logging

import pytest

import holdoff
from tests.support import close_links
from tests.systems.valkey.asking import allows_retry
from tests.systems.valkey.server import Server

PATIENT = 20  # a time-out that a loaded machine does not reach


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_gate_outlives_its_test():
    """Or it would go on trying a port that the next test's server may have."""
    yield
    close_links()


@pytest.fixture(autouse=True)
def said(caplog):
    """The messages of one level about a server."""
    caplog.set_level(logging.DEBUG)
    return lambda level: [
        record.getMessage()
        for record in caplog.records
        if record.levelname == level and vars(record).get("holdoff.state") in ("lost", "found")
    ]


@pytest.fixture
def gate(server):
    """Each call gives another gate on the same key, as another process would have."""

    def make(cls=holdoff.SharedTokenBucket, **settings):
        return cls(**{"url": server.url, "name": "api", "timeout": PATIENT, **settings})

    return make


@pytest.fixture(params=["sync", "async"])
def take(request):
    if request.param == "sync":
        return lambda limiter, n=1: limiter.acquire_sync(n)
    return lambda limiter, n=1: asyncio.run(limiter.acquire(n))


@pytest.fixture(params=["sync", "async"])
def allow(request):
    return functools.partial(allows_retry, in_async=request.param == "async")
