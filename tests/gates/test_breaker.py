"""The circuit breaker."""

import asyncio
import itertools

import pytest

import holdoff
from holdoff import CircuitBreaker, Deadline, RetryQueue, TokenBucket, retry, why
from tests.support import Flaky, Handler, error, outcome, policy, virtual


def tripped(**options):
    breaker = CircuitBreaker(min_calls=4, open_for=10, **{"probes": 2, **options})
    under = policy(breaker, retries=0)
    for result in ("ok", "ok", ConnectionError):
        outcome(under, result)
    assert breaker.state == "closed"
    outcome(under, ConnectionError)
    assert breaker.state == "open"
    return breaker, under


def test_an_open_breaker_refuses_a_call_at_once_and_probes_close_it(clock):
    breaker, under = tripped(name="api")
    with pytest.raises(holdoff.FailureError, match="breaker:open") as caught:
        retry(under)(print)()
    assert (why(caught.value).rule, why(caught.value).attempts) == ("breaker.api", 0)
    clock.advance(10)
    assert [(outcome(under, "ok"), breaker.state) for _ in range(2)] == [
        ((None, 1), "half_open"),
        ((None, 1), "closed"),
    ]
    outcome(under, ConnectionError)
    assert breaker.state == "closed"  # its count began again


def test_a_failed_probe_opens_it_again(clock):
    breaker, under = tripped()
    clock.advance(10)
    outcome(under, "ok")
    outcome(under, ConnectionError)
    assert breaker.state == "open"


def test_a_call_does_not_sleep_for_a_retry_that_will_be_refused(clock):
    assert outcome(policy(CircuitBreaker(min_calls=2)), ConnectionError) == ("breaker", 2)
    assert clock.waits == [1]


def test_fatal_and_old_failures_do_not_open_it(clock):
    under = policy(breaker := CircuitBreaker(min_calls=2, window=30), retries=0)
    for _ in range(9):
        outcome(under, KeyError)
        outcome(under, ConnectionError)
        clock.advance(30)
    assert breaker.state == "closed"
    outcome(under, ConnectionError)
    outcome(under, error("x:y", no_retry=True))  # the server's word that it is in trouble
    assert breaker.state == "open"


@virtual
async def test_neither_a_cancelled_nor_a_hung_probe_wedges_it(clock):
    breaker, under = tripped(probes=1)
    clock.advance(10)
    hang = retry(under)(asyncio.Event().wait)
    cancelled = asyncio.create_task(hang())
    await asyncio.sleep(1)
    assert outcome(under, "ok") == ("breaker", 0)
    cancelled.cancel()
    await asyncio.sleep(1)
    hung = asyncio.create_task(hang())
    await asyncio.sleep(10)
    assert (hung.done(), outcome(under, "ok"), breaker.state) == (False, (None, 1), "closed")


def test_a_probe_that_makes_progress_has_passed(clock):
    breaker, under = tripped(probes=1)
    clock.advance(10)
    assert [breaker.state for _ in holdoff.stream(lambda resume: [1], under, after_items="reconnect")] == ["closed"]


@virtual
async def test_a_queue_waits_for_the_breaker_at_no_cost_in_retries(clock):
    _, under = tripped()
    async with RetryQueue(under, handler := Handler(clock, 1), workers=500) as queue:
        assert await asyncio.gather(*map(queue.submit, range(500))) == list(range(500))
    starts = [at for _, at in handler.starts]
    assert (starts[0], sum(at < 11 for at in starts)) == (10, 2)
    assert starts[-1] < 11.2


@virtual
async def test_a_deadline_ends_the_wait_for_a_gate(clock):
    under = policy(CircuitBreaker(min_calls=1, open_for=999), Deadline(5))
    async with RetryQueue(under, Handler(clock, a=1)) as queue:
        with pytest.raises(ConnectionError) as caught:
            await queue.submit("a")
    assert (why(caught.value).rule, clock.now()) == ("deadline", 5)


@pytest.mark.parametrize("driver", ["calls", "queue"])
@virtual
async def test_a_breaker_that_opens_stops_those_who_were_waiting_for_a_token(clock, driver):
    under, work = policy(TokenBucket(10), CircuitBreaker(min_calls=5, open_for=999), retries=0), Flaky(ConnectionError)
    async with RetryQueue(under, work.later, workers=30) as queue:
        tasks = [
            asyncio.create_task((queue.submit if driver == "queue" else retry(under)(work.later))(n)) for n in range(30)
        ]
        await asyncio.sleep(10)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    assert work.calls == 5


@pytest.mark.parametrize("gate", [holdoff.GrpcBudget, lambda: CircuitBreaker(min_calls=2, window="1d")])
def test_an_attempt_that_made_progress_shows_a_healthy_service(clock, gate):
    def connect(resume):
        yield "item"
        raise ConnectionError

    items = holdoff.stream(connect, policy(gate(), retries=99, wait=0), after_items="reconnect")
    assert len(list(itertools.islice(items, 50))) == 50
