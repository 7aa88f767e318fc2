import logging

import pytest

from tests.contract.cases import cases, sampled
from tests.contract.drivers import IN_PROCESS
from tests.contract.httpx_transports import HTTPX

pytestmark = [
    pytest.mark.timeout(20),  # for a driver that spins or blocks its loop; the rig catches any other hang
    pytest.mark.filterwarnings(
        "ignore:coroutine .* was never awaited"
    ),  # of a lambda's call, cancelled before it began
]


@pytest.fixture(scope="module", autouse=True)
def quiet():
    """Capturing each retry's log line would take longer than the retry."""
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("case", sampled(cases(IN_PROCESS + HTTPX)))
def test_contract(case):
    case.play()
