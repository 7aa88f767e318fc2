"""With one token an hour the server's time all but stands still, so the virtual clock shows each wait."""

import asyncio
import copy
import pickle

import cloudpickle
import pytest

import holdoff
from tests.support import Flaky, policy
from tests.systems.valkey.server import Server

each_deep_copy = pytest.mark.parametrize(
    "duplicate",
    [lambda it: pickle.loads(pickle.dumps(it)), lambda it: pickle.loads(cloudpickle.dumps(it)), copy.deepcopy],
    ids=["pickle", "cloudpickle", "deepcopy"],
)


@each_deep_copy
def test_a_used_limiters_copy_logs_in_and_draws_on_the_same_tokens(clock, duplicate, said):
    with Server(password="secret") as server:
        url = server.url.replace("//", "//:secret@")
        under = policy(holdoff.SharedTokenBucket("1/h", url=url, name="api", timeout=20))
        holdoff.retry(under)(int)()
        holdoff.retry(duplicate(under))(int)()
        assert (round(clock.now() / 3600), said("WARNING")) == (1, [])


@each_deep_copy
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(holdoff.SharedRetryBudget, {"ratio": 0, "floor": "1/h"}), (holdoff.SharedGrpcBudget, {"max_tokens": 4})],
)
def test_a_spent_budgets_copy_is_still_refused_by_the_server(gate, clock, kind, settings, duplicate):
    def attempts_made(under):
        with pytest.raises(ConnectionError):
            holdoff.retry(under)(work := Flaky(ConnectionError))()
        return work.calls

    under = policy(gate(kind, **settings))
    assert (attempts_made(under), attempts_made(duplicate(under))) == (2, 1)


def test_an_assigned_rate_reaches_the_server(gate, clock):
    limiter = gate(rate="1/h")
    limiter.acquire_sync()
    limiter.rate = "6/h"
    limiter.acquire_sync()
    assert round(clock.now() / 60) == 10


def test_an_assigned_key_moves_the_limiter_to_other_tokens(gate, clock):
    limiter = gate(rate="1/h")
    limiter.acquire_sync()
    limiter.key = "other"
    limiter.acquire_sync()
    assert clock.now() == 0


def test_a_new_rate_reaches_a_waiter_whose_question_is_on_its_way(gate, server):
    async def main():
        await bucket.acquire()
        server.freeze()
        waiter = asyncio.create_task(bucket.acquire())
        await asyncio.sleep(0)
        bucket.rate = 100
        server.thaw()
        done, _ = await asyncio.wait([waiter], timeout=10)
        return bool(done)

    bucket = gate(rate="1/h")
    assert asyncio.run(main())
