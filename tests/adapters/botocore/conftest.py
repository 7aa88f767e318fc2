import contextlib

import pytest

import holdoff
from holdoff.adapters.botocore import install
from tests.servers.aws import new_client


@pytest.fixture
def aws():
    return holdoff.load(env={}).policy("aws")


@pytest.fixture
def plain(web):
    """Makes a client with its own retries."""
    with contextlib.ExitStack() as stack:
        yield lambda service, url=web.url, **config: stack.enter_context(
            contextlib.closing(new_client(service, url, **config))
        )


@pytest.fixture
def under(plain, aws):
    """Makes a client under a policy."""
    return lambda service, policy=aws, **config: install(plain(service, **config), policy)
