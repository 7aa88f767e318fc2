import pytest

from holdoff.adapters.flyte import uninstall
from tests.systems.flyte.backend import Backend


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend
    uninstall()
