"""Ctrl-C may land between any two steps of a call. A program that catches it must find the gates as they were."""

import contextlib
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, PacedBudget, RetryBudget, TokenBucket
from tests.isolation import isolated
from tests.support import policy

pytestmark = pytest.mark.slow


def interrupt_often(call):
    """After each interrupt it calls once more, which hangs if the one slot or a lock is still held."""
    interrupts = 0

    def interrupt(number, frame):
        nonlocal interrupts
        interrupts += 1
        raise KeyboardInterrupt

    def call_until_interrupted(so_far):
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-4))
        while interrupts == so_far:  # one that lands in a finaliser is swallowed
            call()

    call()  # imports all that is needed
    signal.signal(signal.SIGALRM, interrupt)
    while interrupts < 3000:
        with contextlib.suppress(KeyboardInterrupt):
            call_until_interrupted(interrupts)
        call()
    with ThreadPoolExecutor(1) as pool:  # a reentrant lock that is still held stops only other threads
        pool.submit(call).result()


def gated(gates):
    others = TokenBucket(1e9, burst=1e6), CircuitBreaker(), RetryBudget()
    return policy(ConcurrencyLimit(1), *(others if gates == "every gate" else ()))


@pytest.mark.parametrize("gates", ["a slot", "every gate"])
@isolated
def test_interrupted_calls_leak_no_slot_and_no_lock(gates):
    interrupt_often(holdoff.retry(gated(gates))(lambda: None))


@pytest.mark.parametrize("gates", ["a slot", "every gate"])
@isolated
def test_interrupted_attempts_leak_no_slot_and_no_lock(gates):
    under = gated(gates)

    def call():
        for attempt in holdoff.attempts(under):
            with attempt:
                pass

    interrupt_often(call)


@isolated
def test_a_paced_budget_takes_no_interrupted_call_for_a_running_one():
    interrupt_often(holdoff.retry(policy(budget := PacedBudget()))(lambda: None))
    assert not budget._running


@isolated
def test_an_interrupt_never_leaves_a_bucket_locked():
    interrupt_often(TokenBucket(1e9, burst=1e6).acquire_sync)
