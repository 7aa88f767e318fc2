"""The cost of one unit of work, in a large job against a small one."""

import asyncio
import gc
import itertools
import tempfile
import time
import tracemalloc
from pathlib import Path

from benchmarks.measuring import Ratio, policy, race
from holdoff import Backoff, Classify, Failed, Policy, Reconciler, RetryQueue, State, WindowLimit, read
from holdoff.adapters.sqlite import SqliteStore
from holdoff.core.masking import masked
from holdoff.testing import MemoryLauncher

PIECES = ["?", "&", "=", ":", "://", "@", "/", " ", "'", '"', "{", "\\", ".", "a", "1", "a" * 16, "pwd", "cookie"]
UNITS = [first + second for first in PIECES for second in ["", "a", ":", "@", "=", "a:"]]
UNITS += ["a://b:", "a:b@", "pwd={", "pwd='", "cookie':'\\", "header value '\\", "[parameters: "]
UNITS += ["Command '", "http://", "url 'a", "Error code: 1", "key=***", "cookie: "]


async def fill_with_waiting(items, read_meter):
    """What `read_meter` gains for each item that is added, fails once, and is left waiting in backoff."""
    all_failed, failed = asyncio.Event(), 0

    async def fail(item):
        nonlocal failed
        failed += 1
        if failed == items:
            all_failed.set()
        raise ConnectionError("refused")

    try:
        async with RetryQueue(policy(initial="1h"), fail, workers=20) as queue:
            before = read_meter()
            for item in range(items):
                queue.add(item)
            await all_failed.wait()
            gained = read_meter() - before
            assert (len(queue), failed) == (items, items)
            raise InterruptedError  # cancels them
    except InterruptedError:
        return gained / items


def bytes_per_item(items):
    tracemalloc.start()
    try:
        return asyncio.run(fill_with_waiting(items, lambda: tracemalloc.get_traced_memory()[0]))
    finally:
        tracemalloc.stop()


def microseconds_per_item(items):
    gc.collect()
    return asyncio.run(fill_with_waiting(items, time.process_time)) * 1e6


def measure_waiting(few, many):
    seconds = {
        f"{few:,} items": min(microseconds_per_item(few) for _ in range(3)),
        f"{many:,} items": microseconds_per_item(many),
    }
    memory = {f"{items:,} items": bytes_per_item(items) for items in (few, many)}
    (time_few, time_many), (bytes_few, bytes_many) = seconds.values(), memory.values()
    return {"waiting item": seconds, "waiting item (bytes)": memory}, [
        Ratio("memory of a waiting item", "700 bytes", max(memory.values()) / 700, 1, margin=1),
        Ratio(f"time per item at {many:,}", f"at {few:,}", time_many / time_few, 1.5),
        Ratio(f"memory per item at {many:,}", f"at {few:,}", bytes_many / bytes_few, 1.5, margin=1),
    ]


async def microseconds_per_key(count):
    """Each key is launched, and then looked at again with nothing to do."""
    with tempfile.TemporaryDirectory() as folder:
        store, launcher = SqliteStore(Path(folder) / "state.db"), MemoryLauncher()
        keys = [f"key-{number}" for number in range(count)]
        await store.add(*keys)
        reconciler = Reconciler(policy(), store=store, launcher=launcher)

        async def look_at_all():
            began = time.process_time()
            for key in keys:
                await reconciler.reconcile(key)
            return time.process_time() - began

        seconds = await look_at_all()
        written = [await store.load(key) for key in keys]
        seconds += await look_at_all()
        assert len(launcher.launched) == count
        assert written == [await store.load(key) for key in keys], "a record was written although nothing changed"
        await store.close()
    return seconds / count * 1e6


def measure_reconciling():
    few = min(asyncio.run(microseconds_per_key(1000)) for _ in range(3))
    many = asyncio.run(microseconds_per_key(10_000))
    figures = {"reconciling a key": {"1,000 keys": few, "10,000 keys": many}}
    return figures, [Ratio("time per key on SQLite at 10,000", "at 1,000", many / few, 1.5)]


def steps_under_a_window(held):
    """A failure comes each second, as the oldest leaves the window, so the window stays exactly at its limit."""
    window = WindowLimit(held, per=held - 0.5)
    under = Policy(Classify(transient=[ConnectionError]), window, Backoff(0.1), endless=["transient"])
    failed, state, seconds = Failed(read(ConnectionError("refused"))), State(), itertools.count(1.0)

    def run(steps=200):
        nonlocal state
        for now in itertools.islice(seconds, steps):
            state, decision = under.step(state, failed, now)
        _, one_too_many = under.step(state, failed, now)
        assert (decision.action, one_too_many.action, one_too_many.count) == ("retry", "give_up", held + 1)
        return steps + 1

    run(held)
    return run


def measure_window(rounds):
    costs = race({f"{held:,} failures": steps_under_a_window(held) for held in (4, 4000)}, rounds)
    few, many = costs.values()
    return {"step under a window": costs}, [Ratio("step under a window at 4,000", "at 4", many / few, None)]


def microseconds_per_character(length):
    """Microseconds for each character of the worst text, which repeats a piece that a search could begin at."""
    texts = (
        f"{lead}{unit * (length // len(unit))}/ ?=@':" for unit in UNITS for lead in ("", "x://", "x://u:", "pwd=")
    )
    return max(min(seconds_to_mask(text), seconds_to_mask(text)) for text in texts) * 1e6 / length


def seconds_to_mask(text):
    began = time.process_time()
    masked(text)
    return time.process_time() - began


def measure_masking():
    """A server chooses what is masked, so no text may take more than linear time."""
    costs = {f"{length:,} characters": microseconds_per_character(length) for length in (2_000, 20_000)}
    short, long = costs.values()
    return {"masking a character": costs}, [Ratio("masking a character of 20,000", "of 2,000", long / short, 2)]
