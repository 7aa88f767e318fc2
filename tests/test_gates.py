"""The gates that live in the process, alone and under calls and queues."""

import asyncio
import contextlib
import itertools
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, Deadline, RetryBudget, RetryQueue, TokenBucket, retry, why
from holdoff.testing import VirtualClock
from tests.support import Flaky, Handler, error, policy, submit, virtual


def test_a_bucket_starts_full_and_refills_up_to_its_burst():
    bucket = TokenBucket(10, burst=3)
    assert [bucket.try_acquire(now=0) for _ in range(4)] == [True, True, True, False]
    assert [bucket.try_acquire(now=tenths / 10) for tenths in range(1, 50)] == [True] * 49
    assert [bucket.try_acquire(n, now=999) for n in (4, 2, 2, 1)] == [False, True, False, True]


def test_reserve_says_how_long_to_wait():
    bucket = TokenBucket("120/min", burst=2)
    assert [bucket.reserve(n, now=0) for n in (2, 1, 2)] == [0, 0.5, 1.5]
    with pytest.raises(ValueError, match="the burst is 2"):
        bucket.reserve(3)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: TokenBucket(0),
        lambda: TokenBucket(math.nan),
        lambda: TokenBucket(1, burst=0),
        lambda: TokenBucket(1).reserve(-1),
        lambda: TokenBucket(1).try_acquire(math.nan),
        lambda: TokenBucket(1).try_acquire(now=math.inf),
        lambda: CircuitBreaker(failure_rate=50),
        lambda: ConcurrencyLimit(0),
        lambda: holdoff.GrpcBudget(max_tokens=1001),
    ],
)
def test_bad_values_are_refused(misuse):
    with pytest.raises(ValueError, match=r"rate|burst|cannot take|now|limit|max_tokens"):
        misuse()


@given(st.lists(st.floats(0, 5), min_size=1))
def test_a_stale_now_mints_nothing(times):
    bucket = TokenBucket(2, burst=3)
    assert sum(bucket.try_acquire(now=now) for now in times) <= 3 + 2 * (max(times) - times[0]) + 1e-6


async def take(bucket, served, name, clock):
    async with bucket:
        served.append((name, round(clock.now(), 6)))


@virtual
async def test_waiters_are_served_in_order_and_a_cancelled_one_gives_its_token_back(clock):
    bucket, served = TokenBucket(1), []
    tasks = {name: asyncio.create_task(take(bucket, served, name, clock)) for name in "abcdef"}
    await asyncio.sleep(0.5)
    tasks["b"].cancel()
    tasks["d"].cancel()
    await asyncio.sleep(0.1)
    await take(bucket, served, "g", clock)
    assert served == [("a", 0), ("c", 1), ("e", 2), ("f", 3), ("g", 4)]


@virtual
async def test_a_newcomer_does_not_overtake_a_waiter_that_the_loop_is_late_to_wake(clock):
    bucket, served = TokenBucket(1, burst=2), []
    tasks = [asyncio.create_task(take(bucket, served, name, clock)) for name in "abc"]
    await asyncio.sleep(0)
    clock.advance(10)
    await asyncio.gather(take(bucket, served, "d", clock), *tasks)
    assert [name for name, _ in served] == list("abcd")


def test_with_blocks_the_thread(clock):
    bucket = TokenBucket(4)
    for _ in range(5):
        with bucket:
            pass
    assert clock.now() == 1


def test_one_bucket_serves_many_threads_and_loops(switching_threads):
    bucket, times = TokenBucket(2000, burst=5), []

    async def in_loop():
        for _ in range(50):
            async with bucket:
                times.append(time.monotonic())

    def in_thread():
        for _ in range(50):
            with bucket:
                times.append(time.monotonic())

    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: job(), [in_thread, lambda: asyncio.run(in_loop())] * 4))
    assert len(times) == 400
    assert all(count <= 5 + 2000 * (at - began) + 1 for count, at in enumerate(sorted(times), 1))


def outcome(under, *results):
    """The rule that ended the call, or None, and how many attempts it made."""
    work = Flaky(*results)
    try:
        retry(under)(work)()
    except Exception as failure:
        return why(failure).rule, work.calls
    return None, work.calls


def test_a_budget_allows_a_share_of_requests_and_never_refuses_a_first_attempt(clock):
    under = policy(RetryBudget("20%", floor=0, name="api"), wait=0)
    outcomes = [outcome(under, ConnectionError) for _ in range(1000)]
    assert {rule for rule, _ in outcomes} == {"budget.api"}
    assert (sum(calls for _, calls in outcomes), min(calls for _, calls in outcomes)) == (1200, 1)


def test_a_budget_forgets_old_requests(clock):
    under = policy(RetryBudget(0.5, floor=0, window=10), wait=0)
    for idle, calls in ((9, 4), (10, 1)):
        for _ in range(20):
            outcome(under, "ok")
        clock.advance(idle)
        assert outcome(under, ConnectionError)[1] == calls
        clock.advance(99)


@pytest.mark.parametrize(
    ("floor", "idle", "retries"), [(10, 0.5, 5), (10, 99, 10), ("1/min", 59, 0), ("1/min", 999, 1)]
)
def test_the_floor_allows_retries_whatever_the_traffic(clock, floor, idle, retries):
    under = policy(RetryBudget(0, floor), wait=0, retries=999)
    outcome(under, ConnectionError)
    clock.advance(idle)
    assert outcome(under, ConnectionError) == ("budget", retries + 1)
    assert clock.waits == []


@pytest.mark.parametrize("budget", [RetryBudget(0, floor=1), RetryBudget(0, floor=0), holdoff.GrpcBudget(4)])
@virtual
async def test_a_queue_waits_for_the_budget_at_no_cost_in_retries(clock, budget):
    handler = Handler(clock, **dict.fromkeys("abcdefgh", 1))
    async with RetryQueue(policy(budget, retries=1, wait=0.01), handler) as queue:
        tasks = [submit(queue, item) for item in "abcdefgh"]
        await asyncio.sleep(2.5)
        assert (await queue.submit("first attempt"), clock.now()) == ("first attempt", 2.5)
    assert [task.result() for task in tasks] == list("abcdefgh")
    assert 6.9 < clock.now() < 10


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
    assert [breaker.state for _ in holdoff.stream(lambda resume: [1], under)] == ["closed"]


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


@virtual
async def test_a_full_group_does_not_block_others_and_idle_groups_are_forgotten(clock):
    limit, handler = ConcurrencyLimit(2, per_group=True), Handler(clock, 10)
    async with RetryQueue(policy(limit), handler, workers=3, group=lambda item: item[0]) as queue:
        for item in ("a1", "a2", "a3", "a4", "a5", "b1"):
            queue.add(item)
    assert dict(handler.starts) == {"a1": 0, "a2": 0, "b1": 0, "a3": 10, "a4": 10, "a5": 20}
    assert limit._slots.groups == {}


@pytest.mark.parametrize(("per_group", "expected"), [(False, [0, 10, 20, 30]), (True, [0, 0, 10, 20])])
@virtual
async def test_calls_wait_for_a_slot_and_hold_none_in_backoff(clock, per_group, expected):
    handler = Handler(clock, 10, a1=1)
    call = retry(policy(ConcurrencyLimit(1, per_group)), group=lambda item: item[0])(handler)
    await asyncio.gather(call("a1"), call("a2"), call("b1"))
    assert [at for _, at in handler.starts] == expected


def test_threads_and_loops_share_the_slots(switching_threads):
    under, lock, inside, most = policy(ConcurrencyLimit(2)), threading.Lock(), [0], []

    @contextlib.contextmanager
    def counted():
        with lock:
            inside[0] += 1
            most.append(inside[0])
        yield
        with lock:
            inside[0] -= 1

    async def work(item):
        with counted():
            await asyncio.sleep(0)

    async def in_queue():
        async with RetryQueue(under, work) as queue:
            for number in range(100):
                queue.add(number)

    def in_thread():
        for _ in range(100):
            retry(under)(counted()(time.sleep))(0)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda job: job(), [in_thread, lambda: asyncio.run(in_queue())] * 3))
    assert (len(most), max(most)) == (600, 2)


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

    items = holdoff.stream(connect, policy(gate(), retries=99, wait=0))
    assert len(list(itertools.islice(items, 50))) == 50


@virtual
async def test_a_deadline_ends_a_queues_wait_for_a_slot(clock):
    async def handle(item):
        await asyncio.sleep(item)
        raise ConnectionError

    async with RetryQueue(policy(ConcurrencyLimit(1), Deadline(5)), handle) as queue:
        queue.add(1000, after=0.5)
        with pytest.raises(ConnectionError):
            await queue.submit(0)
        assert clock.now() == 5


@pytest.mark.parametrize(("rate", "expected"), [(10, [0, 0.55, 0.65, 0.75]), (0.1, [0, 5.5, 15.5, 25.5])])
@virtual
async def test_a_new_rate_reaches_those_who_are_waiting(clock, rate, expected):
    bucket, served = TokenBucket(1), []
    tasks = [asyncio.create_task(take(bucket, served, name, clock)) for name in "abcd"]
    await asyncio.sleep(0.5)
    bucket.rate = rate
    await asyncio.gather(*tasks)
    assert served == list(zip("abcd", expected, strict=True))


def test_gates_that_outlive_a_virtual_clock_work_on_the_next():
    under = policy(TokenBucket(1), CircuitBreaker(min_calls=1, probes=1), RetryBudget(0, floor=1), retries=0)
    with VirtualClock(start=1e6):
        outcome(under, ConnectionError)
    with VirtualClock() as clock:
        assert (outcome(under, "ok"), clock.waits) == ((None, 1), [])
