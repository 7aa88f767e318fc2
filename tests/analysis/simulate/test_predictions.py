"""The simulator against the real drivers: the same clients must make the same attempts at the same times."""

import asyncio
import functools
import math
import random
from collections import Counter

import pytest

import holdoff
from holdoff import (
    Backoff,
    CircuitBreaker,
    Classify,
    ConcurrencyLimit,
    ConsecutiveLimit,
    Deadline,
    Fleet,
    GrpcBudget,
    Outage,
    Policy,
    RetryBudget,
    RetryQueue,
    TokenBucket,
    TotalLimit,
    WindowLimit,
)
from holdoff.analysis.simulate import models
from tests.support import error

SEED = 3
# Odd numbers, so that few things are due in the same instant: asyncio runs those in no promised order.
SMALL = {"clients": 80, "spread": 8.0, "capacity": 12, "down_at": 1.5, "down_for": 4.0, "latency": 0.0713}


def policy(*parts, retries=6, jitter="equal", paced=False, **options):
    budget = paced or any(isinstance(part, RetryBudget | GrpcBudget) for part in parts)
    backoff = Backoff(0.31, max=2.9, jitter=jitter)
    return Policy(Classify(transient=["UNAVAILABLE"]), TotalLimit(retries), backoff, *parts, budget=budget, **options)


def breaker():
    return CircuitBreaker(min_calls=8, window=2.3, open_for=1.37, probes=2)


# A policy, what differs from SMALL, and what must have held back an attempt or given up for the case to count.
CASES = {
    "no jitter": (lambda: policy(jitter="none", retries=3), {}, "total"),
    "decorrelated jitter": (lambda: policy(jitter="decorrelated", retries=3), {}, "total"),
    "window": (lambda: policy(WindowLimit(2, per=2)), {}, "window"),
    "hint": (lambda: policy(retries=2), {"retry_after": 1.13}, "total"),
    "time-out": (lambda: policy(retries=2, attempt_timeout=0.47), {"hang": 1.93}, "total"),
    "progress time-out": (lambda: policy(retries=2, progress_timeout=0.47), {"hang": 1.93}, "total"),
    "limiter": (lambda: policy(TokenBucket(13.7, burst=3)), {}, "limiter"),
    "limiter and deadline": (lambda: policy(TokenBucket(9.7), Deadline(3.3)), {}, "deadline"),
    "budget": (lambda: policy(RetryBudget(0.2, floor=1.7, window=3.1)), {}, "budget"),
    "budget and deadline": (lambda: policy(RetryBudget(0.1, floor=0), Deadline(4.3)), {}, "budget"),
    "grpc budget": (lambda: policy(GrpcBudget(10, 0.5)), {}, "budget"),
    "breaker": (lambda: policy(breaker()), {}, "breaker"),
    "breaker and deadline": (lambda: policy(breaker(), Deadline(2.9)), {}, "breaker"),
    "concurrency": (lambda: policy(ConcurrencyLimit(5)), {"hang": 1.93}, "concurrency"),
    "concurrency and deadline": (lambda: policy(ConcurrencyLimit(9), Deadline(4.3)), {"hang": 1.93}, "deadline"),
    "slots held while waiting for a token": (
        lambda: policy(ConcurrencyLimit(9), TokenBucket(9.7), Deadline(3.3)),
        {},
        "deadline",
    ),
    "groups": (lambda: policy(ConcurrencyLimit(1, per_group=True)), {"groups": 4, "hang": 0.97}, "concurrency"),
    "processes": (lambda: policy(TokenBucket(4.3), breaker()), {"processes": 3}, "breaker"),
    "all gates": (
        lambda: policy(TokenBucket(17.3, burst=2), RetryBudget(0.3, floor=1.7), breaker(), ConcurrencyLimit(3)),
        {},
        "breaker",
    ),
}


@pytest.fixture
def predicted(monkeypatch):
    """Each simulated attempt, as its client and time."""
    attempts = []
    for model in (models.Service, models.Cluster):

        def attempt(self, client, number, now, original=model.attempt):
            attempts.append((client, now))
            return original(self, client, number, now)

        monkeypatch.setattr(model, "attempt", attempt)
    return attempts


@pytest.fixture(autouse=True)
def same_jitter():
    """The drivers draw from the global generator."""
    before = random.getstate()
    random.seed(SEED)
    yield
    random.setstate(before)


class RealService:
    """The service as the manual describes it, sharing no code with the simulator's."""

    def __init__(self, outage, clock):
        self.outage, self.clock, self.attempts, self.asked = outage, clock, [], Counter()

    async def handle(self, client):
        outage, now = self.outage, self.clock.now()
        self.attempts.append((client, now))
        down = outage.down_at <= now < outage.down_at + outage.down_for
        self.asked[math.floor(now)] += not down
        full = self.asked[math.floor(now)] > outage.capacity
        # Attempts that start together are answered in order, a hair apart. asyncio would pick any order.
        hair = 1e-8 * sum(at == now for _, at in self.attempts[:-1])
        await asyncio.sleep(hair + (outage.hang if down and outage.hang else outage.latency))
        if down or full:
            raise error("UNAVAILABLE", retry_after=outage.retry_after)


async def give_ups_of(clients, arrivals):
    async def arrive(client, at):
        await asyncio.sleep(at)
        await clients(client)

    outcomes = await asyncio.gather(*map(arrive, range(len(arrivals)), arrivals), return_exceptions=True)
    return Counter(holdoff.why(outcome).rule for outcome in outcomes if outcome is not None)


async def through_queues(make_policy, service, outage, arrivals):
    def group(client):
        return client // outage.processes % outage.groups

    workers = outage.workers or outage.clients
    queues = [RetryQueue(make_policy(), service.handle, workers, group=group) for _ in range(outage.processes)]
    for queue in queues:
        await queue.__aenter__()
    try:
        return await give_ups_of(lambda client: queues[client % len(queues)].submit(client), arrivals)
    finally:
        for queue in queues:
            await queue.__aexit__(None, None, None)


async def through_calls(make_policy, service, outage, arrivals):
    policies = [make_policy() for _ in range(outage.processes)]

    async def call(client):
        turn, process = divmod(client, outage.processes)
        async for attempt in holdoff.attempts(policies[process], group=turn % outage.groups):
            with attempt:
                await service.handle(client)

    return await give_ups_of(call, arrivals)


def assert_same(predicted, real):
    predicted, real = sorted(predicted), sorted(real)
    assert [client for client, _ in predicted] == [client for client, _ in real]
    assert [at for _, at in predicted] == pytest.approx([at for _, at in real], abs=1e-5)


@pytest.mark.parametrize(
    ("driver", "workers"), [("queue", None), pytest.param("queue", 2, marks=pytest.mark.slow), ("call", None)]
)
@pytest.mark.parametrize("case", CASES)
def test_predicts_every_attempt_of_the_real_driver(case, driver, workers, predicted, clock):
    make_policy, changes, at_work = CASES[case]
    outage = Outage(**SMALL | changes, driver=driver, workers=workers)
    (result,) = holdoff.simulate(make_policy(), workload=outage, seed=SEED).results.values()

    service, arrivals = RealService(outage, clock), models.Model(outage.clients, outage.spread, SEED).arrivals
    give_ups = clock.run(
        (through_queues if driver == "queue" else through_calls)(make_policy, service, outage, arrivals)
    )

    assert_same(predicted, service.attempts)
    assert (result.attempts, result.give_ups) == (len(service.attempts), give_ups)
    assert result.peak_load == max(Counter(math.floor(at) for _, at in service.attempts).values())
    if workers is None:
        assert result.give_ups.get(at_work) or result.gates[at_work].held


@pytest.mark.parametrize(
    ("options", "changes"), [({}, {}), ({}, {"groups": 3}), ({"attempt_timeout": 0.47}, {"hang": 1.93})]
)
def test_predicts_the_totals_of_real_calls_under_the_default_budget(options, changes, clock):
    """The budget lets several retries go in one instant, so which client makes each attempt may differ."""
    make_policy = functools.partial(policy, retries=3, jitter="none", paced=True, **options)
    outage = Outage(**SMALL | {"down_for": 9.0, "spread": 12.0} | changes)
    default, plain = holdoff.simulate(
        make_policy(), make_policy(paced=False), workload=outage, seed=SEED
    ).results.values()

    service, arrivals = RealService(outage, clock), models.Model(outage.clients, outage.spread, SEED).arrivals
    give_ups = clock.run(through_calls(make_policy, service, outage, arrivals))

    assert default.attempts == pytest.approx(len(service.attempts), rel=0.05)
    assert default.gave_up == pytest.approx(give_ups.total(), abs=3)
    assert plain.attempts > 1.1 * len(service.attempts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpc", "flyte-sdk"])
def test_predicts_a_real_queue_under_a_shipped_policy(name, predicted, clock):
    def make_policy():
        return holdoff.load().policy(name)

    outage = Outage(
        clients=400, spread=3, capacity=90, down_at=0.5, down_for=5, latency=0.0713, driver="queue", workers=20
    )
    holdoff.simulate(make_policy(), workload=outage, seed=SEED)
    service = RealService(outage, clock)
    clock.run(through_queues(make_policy, service, outage, models.Model(400, 3, SEED).arrivals))
    assert len(service.attempts) > 800
    assert_same(predicted, service.attempts)


@pytest.mark.parametrize("gates", [list, lambda: [ConcurrencyLimit(9), CircuitBreaker(0.2, 5, open_for=7.3)]])
def test_predicts_a_real_queue_of_jobs_whose_progress_resets_rules(gates, predicted, clock):
    def make_policy():
        classify = Classify(user=["exit:1"], preempted=["pod:PreemptionByScheduler"])
        return Policy(classify, ConsecutiveLimit(1), TotalLimit(4), Backoff(1.1, max=9, reset_after=4), *gates())

    fleet = Fleet(jobs=30, spread=20, work=25, startup=3.1, checkpoint=0, crash_rate=0.03, preemption_rate=0.08)
    (result,) = holdoff.simulate(make_policy(), workload=fleet, seed=SEED).results.values()
    foreseen, cluster = predicted[:], models.Cluster(fleet, make_policy().classify, SEED)
    predicted.clear()

    async def job(index):
        attempt = queue.attempt(index)
        lasts, failure, progress_after, *_ = cluster.attempt(index, attempt.number, clock.now())
        if progress_after <= lasts:
            await asyncio.sleep(progress_after)
            attempt.progress()
            lasts -= progress_after
        await asyncio.sleep(lasts)
        if failure:
            raise holdoff.FailureError(failure)

    async def main():
        async with queue:
            return await give_ups_of(queue.submit, cluster.arrivals)

    queue = RetryQueue(make_policy(), job, fleet.jobs)
    assert clock.run(main()) == result.give_ups
    assert set(result.give_ups) == {"consecutive", "total"}
    assert all(use.held for use in result.gates.values())
    assert_same(foreseen, predicted)
