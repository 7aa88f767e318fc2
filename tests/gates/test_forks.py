"""A forked child has none of its parent's other threads, so it must not wait for anything that they held."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import traceback

import pytest

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, GrpcBudget, RetryBudget, TokenBucket, retry
from tests.isolation import PATIENCE, isolated
from tests.support import Flaky, policy

pytestmark = pytest.mark.slow


def in_a_child(check):
    if not (child := os.fork()):
        try:
            signal.alarm(PATIENCE // 2)
            check()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, "the child hung" if status == -signal.SIGALRM else "the child failed"


@isolated
def test_a_child_has_the_slots_that_its_parents_threads_hold():
    retrying, all_in = retry(policy(ConcurrencyLimit(2))), threading.Barrier(3)

    @retrying
    def hold():
        all_in.wait()
        threading.Event().wait()

    for _ in range(2):
        threading.Thread(target=hold, daemon=True).start()
    all_in.wait()
    in_a_child(retrying(retrying(lambda: None)))  # takes both


@isolated
def test_a_child_starts_with_fresh_counts_and_the_parent_keeps_its_own():
    bucket, breaker, budget = TokenBucket("1/h"), CircuitBreaker(min_calls=1, open_for="1h"), GrpcBudget(10)
    with contextlib.suppress(ConnectionError):
        retry(policy(bucket, breaker, budget, retries=0))(Flaky(ConnectionError))()

    def expect(*counts):
        found = bucket.try_acquire(), breaker.state, budget.tokens
        assert found == counts, found

    in_a_child(lambda: expect(True, "closed", 10))
    expect(False, "open", 9)


def calling_through_gates(folder):
    return retry(policy(TokenBucket(1e9, burst=1e6), CircuitBreaker(), RetryBudget(), ConcurrencyLimit(1000)))(int)


def reloading(folder):
    (folder / "retry.toml").write_text("[policy.p]\nextends = 'grpc'")
    config = holdoff.load(folder / "retry.toml")
    return lambda: (config.reload(), config.policy("p"), config.live("p"))


def tracking(folder):
    tracker, keys = holdoff.Tracker(policy()), itertools.count()
    return lambda: (tracker.started(key := next(keys)), tracker.succeeded(key))


@pytest.mark.parametrize("busy_with", ["calling_through_gates", "reloading", "tracking"])
@isolated
def test_a_child_finds_no_lock_held_whatever_other_threads_were_doing(tmp_path, busy_with):
    use, done = globals()[busy_with](tmp_path), threading.Event()

    def keep_using():
        while not done.is_set():
            use()

    use()  # imports all that is needed
    sys.setswitchinterval(1e-5)
    for _ in range(2):
        threading.Thread(target=keep_using).start()
    try:
        for _ in range(30):
            in_a_child(use)
    finally:
        done.set()
