import logging

import pytest

from tests.contract.cases import cases
from tests.contract.clients import CLIENTS, Grpc
from tests.contract.drivers import IN_PROCESS

pytestmark = [
    pytest.mark.timeout(20),  # for a driver that spins or blocks its loop; the rig catches any other hang
    pytest.mark.filterwarnings(
        "ignore:coroutine .* was never awaited"
    ),  # of a lambda's call, cancelled before it began
]


@pytest.fixture(scope="module", autouse=True)
def grpc_server():
    with Grpc.serving():
        yield


@pytest.fixture(scope="module", autouse=True)
def quiet():
    """Capturing each retry's log line would take longer than the retry."""
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("case", cases(IN_PROCESS + CLIENTS))
def test_contract(case):
    case.play()
