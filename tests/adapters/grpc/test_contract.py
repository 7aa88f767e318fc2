"""The contract's situations, played by the gRPC channels."""

import pytest

from tests.contract.cases import cases, sampled
from tests.contract.grpc_channels import GRPC, Grpc

pytestmark = [pytest.mark.slow, pytest.mark.timeout(20)]


@pytest.fixture(scope="module", autouse=True)
def grpc_server():
    with Grpc.serving():
        yield


@pytest.mark.parametrize("case", sampled(cases(GRPC)))
def test_contract(case):
    case.play()
