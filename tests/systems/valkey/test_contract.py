"""The contract's situations, with the gates that count on a server."""

import functools
import uuid

import pytest

import holdoff
from tests.contract import gates
from tests.contract.cases import cases
from tests.contract.drivers import IN_PROCESS
from tests.systems.valkey.server import Server

pytestmark = pytest.mark.timeout(60)


class Shared:
    real_time, threads, server = True, ("holdoff-shared",), None

    @functools.cached_property
    def key(self):
        return uuid.uuid4().hex  # since an earlier case's last call may still be on its way

    def make(self):
        local = super().make()
        settings = {name: getattr(local, name) for name in self.settings}
        return getattr(holdoff, f"Shared{type(local).__name__}")(
            **settings, url=self.server.url, key=self.key, timeout=20
        )

    def toml(self):
        return super().toml().replace("{", f'{{ url = "{self.server.url}", key = "{self.key}", timeout = 20,')

    async def prepare(self):
        pass


class Bucket(Shared, gates.Bucket):
    settings = ("rate", "burst")
    _was_shut = False

    async def shut(self):
        seconds, microseconds = self.server.client.time()
        self.server.client.hset(
            f"holdoff:v1:limiter:{self.key}", mapping={"balance": 0, "at": seconds * 10**6 + microseconds}
        )
        self._was_shut = True

    async def assert_free(self):
        """The server takes no token back, so those of waiters stay reserved, for this process's next attempts."""
        balance = float(self.server.client.hget(f"holdoff:v1:limiter:{self.key}", "balance") or self.admits)
        assert balance > -self.admits - 1.5, "more is reserved than the burst"
        if not self._was_shut:
            assert -0.5 < self.admits - balance - self.rig.sent < 1.5, "the tokens taken are not the attempts sent"


class Budget(Shared, gates.Budget):
    settings = ("ratio", "floor", "window")


class GrpcBudget(Shared, gates.GrpcBudget):
    settings = ("max_tokens", "token_ratio")


@pytest.fixture(scope="module", autouse=True)
def one_server():
    with Server() as Shared.server:
        yield


@pytest.mark.parametrize("case", cases(IN_PROCESS, {gate.__name__: (gate,) for gate in (Bucket, Budget, GrpcBudget)}))
def test_contract(case):
    case.play()
