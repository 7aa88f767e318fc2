"""The collector closes a half-read stream that is in a cycle, and may do so in the middle of anything."""

import gc
import sys

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, RetryBudget, TokenBucket
from tests.isolation import isolated
from tests.support import policy


class Streams:
    def __init__(self, *gates):
        self.policy, self.open, self.errors = policy(*gates), 0, []
        sys.unraisablehook = lambda raised: self.errors.append(raised.exc_value)
        self.abandon_one()  # imports all that is needed
        gc.collect()
        gc.freeze()  # so that a full collection is quick

    def connect(self, resume):
        self.open += 1
        try:
            yield from "ab"
        finally:
            self.open -= 1

    def half_read(self):
        items = iter(holdoff.stream(self.connect, self.policy, after_items="reconnect"))
        next(items)
        return items

    def abandon_one(self):
        cycle = [self.half_read()]
        cycle.append(cycle)

    def check_that_all_is_free(self, slots):
        gc.collect()
        assert (self.open, self.errors) == (0, []), (self.open, self.errors)
        assert len([self.half_read() for _ in range(slots)]) == self.open + slots


def other_gates():
    return TokenBucket(1e9, burst=1e6), CircuitBreaker(), RetryBudget()


@isolated
def test_streams_are_closed_safely_by_a_collector_that_runs_all_the_time():
    streams = Streams(ConcurrencyLimit(300), *other_gates())
    for threshold in range(1, 31):
        gc.set_threshold(threshold, 1, 1)
        for _ in range(10):
            streams.abandon_one()
    gc.set_threshold(700)
    streams.check_that_all_is_free(300)


@isolated
def test_a_stream_is_closed_safely_at_any_allocation_of_another_call():
    streams = Streams(ConcurrencyLimit(2, per_group=True), *other_gates())
    call = holdoff.retry(streams.policy, group=lambda: "other")(lambda: None)
    for allocations in range(100):
        gc.disable()
        gc.collect()
        streams.abandon_one()
        gc.set_threshold(max(1, gc.get_count()[0] + allocations))
        gc.enable()
        call()
    streams.check_that_all_is_free(2)
