"""Memory comes back. SOAK=1 runs a million keys and lines, and `pytest -s` shows the figures."""

import asyncio
import gc
import json
import logging
import os
import subprocess
import sys
from collections import Counter

import pytest

from holdoff import CircuitBreaker, ConcurrencyLimit, Deadline, RetryBudget, RetryQueue, TokenBucket, Tracker
from tests.support import policy, virtual

SIZE = 1_000_000 if os.environ.get("SOAK") else 4000
WARM_UP = 200
SLACK = 400  # blocks. One left behind by each key of any one fate would be more.

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600 if os.environ.get("SOAK") else 120)]


@pytest.fixture(autouse=True)
def no_log_records():
    logging.disable()  # pytest would keep them all
    yield
    logging.disable(logging.NOTSET)


def blocks():
    """How many pieces of memory Python holds. Unlike tracemalloc, counting them slows nothing down."""
    gc.collect()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()  # which keep names of attributes
    return sys.getallocatedblocks()


def table_bytes(owner):
    """An emptied table is one block, however large it has stayed."""
    return sum(map(sys.getsizeof, vars(owner).values()))


def assert_came_back(what, start, peak, end):
    print(f"\n{what}, {SIZE} keys: {start} blocks at the start, {peak} when full, {end} at the end")
    assert peak - start > SIZE
    assert end - start < SLACK


@pytest.mark.parametrize("forget_idle", [None, "1h"])
def test_a_tracker_returns_to_its_starting_memory(clock, forget_idle):
    tracker = Tracker(policy(retries=1), forget_idle=forget_idle)

    def soak(keys):
        for key in keys:
            tracker.started(key, 1)
            assert tracker.failed(key, ConnectionError(key), 1).action == "retry"
        peak = blocks()
        for key in keys:
            if key % 4 == 0:
                assert tracker.succeeded(key).action == "done"
            elif key % 4 == 1:
                assert tracker.failed(key, FileExistsError(key)).action == "done"
            elif key % 4 == 2:
                assert tracker.failed(key, ConnectionError(key), 2).action == "give_up"
            if key % 4 > 1 and not forget_idle:
                tracker.forget(key)
        clock.advance("2h")
        tracker.succeeded("one more event drops the idle keys")
        assert len(tracker) == 0
        return peak

    soak(range(WARM_UP))
    tables, start = table_bytes(tracker), blocks()
    peak = soak(range(WARM_UP, WARM_UP + SIZE))
    assert_came_back(f"Tracker with forget_idle={forget_idle}", start, peak, blocks())
    assert table_bytes(tracker) <= tables


@pytest.mark.parametrize("gated", [False, True])
@virtual
async def test_a_running_queue_returns_to_its_starting_memory(clock, gated):
    fates = ("succeeds", "fails once", "fails always", "fatal", "cancelled while waiting", "cancelled while running")
    gates = (
        TokenBucket(1e6, burst=100),
        ConcurrencyLimit(2, per_group=True),
        RetryBudget(floor=1000),
        CircuitBreaker(0.9, open_for=1),
        Deadline("30d"),
    )
    ends = Counter()

    async def handle(key):
        fate = fates[key % len(fates)]
        if fate == "cancelled while running":
            ends[fate] += queue.cancel(key)
        await asyncio.sleep(0)
        if fate == "fatal":
            raise ValueError(key)
        if fate == "fails always" or (fate == "fails once" and queue.attempt(key).number == 1):
            raise ConnectionError(key)
        ends[fate] += 1

    def gave_up(key, error):
        ends[fates[key % len(fates)]] += 1

    async def soak(keys):
        ends.clear()
        waiting = [key for key in keys if fates[key % len(fates)] == "cancelled while waiting"]
        for key in keys:
            queue.add(key, after="1d" if fates[key % len(fates)] == "cancelled while waiting" else 0)
        peak = blocks()
        await asyncio.sleep(0.5)
        ends["cancelled while waiting"] = sum(map(queue.cancel, waiting))
        await queue.join()
        assert ends == Counter(fates[key % len(fates)] for key in keys)
        clock.waits.clear()
        return peak

    def queue_tables():
        return table_bytes(queue._pool) + table_bytes(queue._pool.entries.scheduler)

    soaked = policy(*gates if gated else (), retries=1, attempt_timeout=60)
    async with RetryQueue(soaked, handle, group=lambda key: key // 8, on_give_up=gave_up) as queue:
        await soak(range(WARM_UP))
        tables, start = queue_tables(), blocks()
        peak = await soak(range(WARM_UP, WARM_UP + SIZE))
        assert_came_back(f"RetryQueue with gated={gated}", start, peak, blocks())
        assert queue_tables() < tables + 20_000  # a deque keeps a few spare blocks


REPLAY = """
import resource, sys
from holdoff.cli import main
status = main(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (1024 if sys.platform == "darwin" else 1), file=sys.stderr)
sys.exit(status)
"""


def test_a_long_trace_replays_in_constant_memory(tmp_path):
    message = "m" * (20_000_000 // SIZE)  # so that keeping the lines would show at either size

    def peak_kb(lines):
        trace, record = tmp_path / "trace", tmp_path / f"state-{lines}"
        with trace.open("w") as file:
            for n in range(lines):
                # No two codes are alike, so a cache without a bound would show.
                failure = {"code": f"job:{n}", "message": message, "ran_for": 1, "cause": {"code": "UNAVAILABLE"}}
                print(json.dumps({"at": n, "event": "failed", "attempt": n + 1, **failure}), file=file)
        # A process inherits the peak of the one that forks it, so that must be a small one.
        command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", REPLAY, "replay", "flyte-watch", trace]
        done = subprocess.run([*command, "--state", record], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        trace.unlink()
        assert done.returncode == 0, done.stderr
        assert json.loads(record.read_text())["counted"] == lines
        return int(done.stderr)

    short, long = peak_kb(WARM_UP), peak_kb(SIZE)
    print(f"\nreplay: a peak of {short} KB for {WARM_UP} lines, and {long} KB for {SIZE}")
    assert long < short + 4000
