import asyncio
import logging

import pytest

import holdoff
from holdoff.gates.shared.gate import _gates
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
    for gate in list(_gates):
        gate._link.close()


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
    if request.param == "sync":
        return lambda budget, **options: budget._allow(**options)
    return lambda budget, **options: asyncio.run(budget._allow_async(**options))
