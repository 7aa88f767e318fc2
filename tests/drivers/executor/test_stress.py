"""Many threads submit, cancel and shut down at once. What is asserted holds however they interleave."""

import logging
import random
import threading
from collections import Counter
from concurrent import futures

import pytest

import holdoff
from holdoff import ConcurrencyLimit, RetryExecutor, TokenBucket
from tests.isolation import PATIENCE
from tests.support import policy

SUBMITTERS, CALLS, WORKERS, SLOTS = 6, 60, 12, 3
GATES = {
    "none": list,
    "slots": lambda: [ConcurrencyLimit(SLOTS)],
    "slots and tokens": lambda: [ConcurrencyLimit(SLOTS), TokenBucket(20_000, 2)],
}


class Service:
    """Call `n` fails `n % 4` times, so under two retries one call in four gives up."""

    def __init__(self):
        self.attempts, self.inside, self.most_inside, self._lock = Counter(), 0, 0, threading.Lock()

    def __call__(self, number):
        with self._lock:
            self.attempts[number] += 1
            attempt, self.inside = self.attempts[number], self.inside + 1
            self.most_inside = max(self.most_inside, self.inside)
        with self._lock:
            self.inside -= 1
        if attempt <= number % 4:
            raise ConnectionError(number)
        return number


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("trouble", ["none", "cancels", "shutdown"])
def test_every_call_ends_exactly_once(switching_threads, caplog, gates, trouble):
    caplog.set_level(logging.ERROR, "holdoff")
    under, service = policy(*GATES[gates](), retries=2, wait=1e-4), Service()
    executors = [RetryExecutor(under, WORKERS // 2) for _ in range(2)]  # so that each is woken by the other's slots
    submitted, ended, attempts_at_cancel = {}, [], {}

    def submit_some(first):
        rng = random.Random(first)
        for number in range(first, first + CALLS):
            try:
                submitted[number] = executors[number // CALLS % 2].submit(service, number)
            except RuntimeError:
                assert trouble == "shutdown"
                return
            submitted[number].add_done_callback(ended.append)
            if trouble == "cancels" and submitted[victim := rng.randint(first, number)].cancel():
                attempts_at_cancel.setdefault(victim, service.attempts[victim])
            if trouble == "shutdown" and number == CALLS // 2:
                executors[0].shutdown(cancel_futures=True)

    with futures.ThreadPoolExecutor(SUBMITTERS) as submitters:
        list(submitters.map(submit_some, range(0, SUBMITTERS * CALLS, CALLS)))
    left = futures.wait(submitted.values(), PATIENCE).not_done
    for executor in executors:
        executor.shutdown(cancel_futures=True)

    assert (left, caplog.text) == (set(), "")
    assert Counter(ended) == Counter(submitted.values())
    assert attempts_at_cancel == {number: service.attempts[number] for number in attempts_at_cancel}
    for number, future in submitted.items():
        if future.cancelled():
            assert trouble == "shutdown" or number in attempts_at_cancel
        elif (error := future.exception()) is None:
            assert (future.result(), service.attempts[number]) == (number, number % 4 + 1)
        else:
            why = holdoff.why(error)
            assert (error.args, why.attempts) == ((number,), service.attempts[number])
            assert (why.rule, why.attempts) == ("total", 3) or (why.rule == "stopped" and trouble != "none")
    if gates != "none":
        assert service.most_inside <= SLOTS
        assert_all_slots_are_free(under)


def assert_all_slots_are_free(under):
    together = threading.Barrier(SLOTS, timeout=PATIENCE)
    with RetryExecutor(under, SLOTS) as executor:
        assert sorted(executor.map(lambda _: together.wait(), range(SLOTS))) == list(range(SLOTS))
