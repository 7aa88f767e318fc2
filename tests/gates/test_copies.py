"""Ray, Dask and Flyte send policies and functions to other processes. A copy has the settings, and not the counts."""

import asyncio
import contextlib
import copy
import pickle

import cloudpickle
import pytest
from aiolimiter import AsyncLimiter

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, GrpcBudget, RetryBudget, TokenBucket, retry
from holdoff.testing import VirtualClock
from tests.drivers.calls.ways import hold_a_slot
from tests.isolation import isolated, run_python
from tests.support import Flaky, policy, virtual


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


def cloudpickled(thing):
    return pickle.loads(cloudpickle.dumps(thing))


each_deep_copy = pytest.mark.parametrize("duplicate", [pickled, cloudpickled, copy.deepcopy])
each_copy = pytest.mark.parametrize("duplicate", [pickled, cloudpickled, copy.deepcopy, copy.copy])

SETTINGS = {
    TokenBucket: {"rate": 7, "burst": 3},
    CircuitBreaker: {"failure_rate": 0.25, "min_calls": 4, "window": 5, "open_for": 6, "probes": 2},
    RetryBudget: {"ratio": 0.5, "floor": 3, "window": 4},
    GrpcBudget: {"max_tokens": 20, "token_ratio": 0.5},
    holdoff.PacedBudget: {"burst": 3},
    ConcurrencyLimit: {"limit": 3, "per_group": True},
}
SHARED_SETTINGS = {
    holdoff.SharedTokenBucket: {**SETTINGS[TokenBucket], "fallback": 2},
    holdoff.SharedRetryBudget: {**SETTINGS[RetryBudget], "fallback": 2},
    holdoff.SharedGrpcBudget: SETTINGS[GrpcBudget],
}


def fail_once(*gates):
    with contextlib.suppress(ConnectionError):
        retry(policy(*gates, retries=0))(Flaky(ConnectionError))()


@each_copy
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_used_gates_copy_has_its_settings(clock, kind, duplicate):
    settings = {**SETTINGS[kind], "name": "api"}
    fail_once(gate := kind(**settings))
    twin = duplicate(gate)
    assert (type(twin), {name: getattr(twin, name) for name in settings}) == (kind, settings)


@each_copy
@pytest.mark.parametrize("kind", SHARED_SETTINGS)
def test_a_shared_gates_copy_has_its_settings_and_needs_no_server(tmp_path, kind, duplicate):
    settings = {**SHARED_SETTINGS[kind], "name": "api", "key": "shop/api", "timeout": 3}
    gate = kind(url=f"unix://:secret@{tmp_path}/absent.sock", **settings)
    twin = duplicate(gate)
    assert (type(twin), twin.url, {name: getattr(twin, name) for name in settings}) == (kind, gate.url, settings)
    assert "secret" not in repr(twin)


@each_copy
def test_a_gates_copy_has_fresh_counts_and_the_gate_keeps_its_own(clock, duplicate):
    def counts(bucket, breaker, budget):
        return bucket.try_acquire(), breaker.state, budget.tokens

    gates = TokenBucket("1/h"), CircuitBreaker(min_calls=1), GrpcBudget(10)
    fail_once(*gates)
    assert counts(*map(duplicate, gates)) == (True, "closed", 10)
    assert counts(*gates) == (False, "open", 9)


@each_copy
def test_a_spent_budgets_copy_allows_a_retry(clock, duplicate):
    budget = RetryBudget(ratio=0, floor="1/h")
    with pytest.raises(ConnectionError) as caught:
        retry(policy(budget))(Flaky(ConnectionError))()
    assert holdoff.why(caught.value).rule == "budget"
    assert retry(policy(duplicate(budget)))(Flaky(ConnectionError, "sent"))() == "sent"


@each_copy
@virtual
async def test_a_full_limits_copy_has_no_holders_and_no_waiters(clock, duplicate):
    slots = ConcurrencyLimit(1)
    others = [await hold_a_slot(policy(slots), 60) for _ in range(2)]
    await retry(policy(duplicate(slots)))(asyncio.sleep)(1)
    assert clock.now() == pytest.approx(1)
    await asyncio.gather(*others)


@each_deep_copy
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_gated_policys_copy_retries_as_it_does(clock, kind, duplicate):
    twin = duplicate(policy(kind(**SETTINGS[kind]), retries=2, name="api", attempt_timeout=9))
    with pytest.raises(ConnectionError) as caught:
        retry(twin)(Flaky(ConnectionError))()
    gave_up = holdoff.why(caught.value)
    assert (gave_up.policy, gave_up.rule, clock.waits, twin.attempt_timeout) == ("api", "total", [1, 2], 9)


def check_that_copies_share(clock, hourly_limiter, duplicate):
    async def times_of_calls(*policies):
        began, times = clock.now(), []
        for under in policies:
            await retry(under)(asyncio.sleep)(0)
            times.append(round(clock.now() - began))
        return times

    both = policy(hourly_limiter, name="one"), policy(hourly_limiter, name="other")
    assert clock.run(times_of_calls(*both)) == [0, 3600]
    assert clock.run(times_of_calls(*duplicate(both))) == [0, 3600]


@each_deep_copy
def test_policies_that_share_a_used_bucket_share_its_fresh_copy(clock, duplicate):
    check_that_copies_share(clock, TokenBucket("1/h"), duplicate)


@isolated  # a copy that takes in the limiter's event loop leaves half a loop behind, which can crash pytest
def test_policies_that_share_a_used_aiolimiter_share_its_fresh_copy():
    for duplicate in (pickled, cloudpickled, copy.deepcopy):
        check_that_copies_share(VirtualClock(), AsyncLimiter(1, 3600), duplicate)


@each_deep_copy
@pytest.mark.parametrize("how", ["policy", "live"])
def test_a_policy_from_a_file_is_copied_with_its_last_reload(clock, tmp_path, how, duplicate):
    text = "[policy.p]\ntotal = {}\nbackoff = 0\nlimiter = '1/h'\nclassify.transient = ['python:ConnectionError']"
    (path := tmp_path / "retry.toml").write_text(text.format(5))
    config = holdoff.load(path)
    live = config.live("p")
    retry(live)(Flaky("takes the token"))()
    path.write_text(text.format(1))
    assert config.reload()
    twin = duplicate(live if how == "live" else config.policy("p"))
    with pytest.raises(ConnectionError):
        retry(twin)(work := Flaky(ConnectionError))()
    assert (work.calls, round(clock.now())) == (2, 3600)


def every_gate():
    return policy(TokenBucket("1/h"), CircuitBreaker(), RetryBudget(), ConcurrencyLimit(1))


def double(n):
    return 2 * n


@pytest.mark.parametrize("style", ["def", "async def", "lambda around a coroutine"])
def test_a_decorated_function_is_cloudpickled_with_fresh_gates(clock, style):
    async def double_later(n):
        return 2 * n

    def call(function):
        async def awaited():
            return await function(21)

        return function(21) if style == "def" else clock.run(awaited())

    work = {"def": lambda n: 2 * n, "async def": double_later, "lambda around a coroutine": lambda n: double_later(n)}
    decorated = retry(every_gate())(work[style])
    call(decorated)
    twin = cloudpickled(decorated)
    assert [(call(twin), round(clock.now())) for _ in range(2)] == [(42, 0), (42, 3600)]


@retry(policy(ConcurrencyLimit(1)))
def triple(n):
    return 3 * n


@each_deep_copy
def test_a_function_decorated_where_it_is_defined_can_be_sent(duplicate):
    assert duplicate(triple)(14) == 42


def test_a_cloudpickled_function_works_in_another_process():
    decorated = retry(every_gate())(lambda n: 2 * n)
    decorated(1)  # the next token here is an hour away
    run_python(f"import pickle; assert pickle.loads({cloudpickle.dumps(decorated)!r})(21) == 42")
