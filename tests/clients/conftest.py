import os

import pytest

from tests.clients.grpc_server import GrpcServer
from tests.clients.http_server import HttpServer
from tests.clients.relay import Relay


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    """Every client here would follow these away from loopback."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server():
    with GrpcServer() as server:
        yield server


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


@pytest.fixture
def web():
    with HttpServer() as web:
        yield web
