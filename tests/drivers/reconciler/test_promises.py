"""The reconciler's promises, under crashes at every call and under replicas that race."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import pytest

from holdoff import Backoff, Classify, ConsecutiveLimit, Failure, Policy, Reconciler, TotalLimit
from holdoff.testing import MemoryLauncher, MemoryStore

pytestmark = pytest.mark.slow

KINDS = {"signal:KILL": "system", "signal:TERM": "preempted"}
POLICY = Policy(
    Classify(system="signal:KILL", preempted="signal:TERM"),
    ConsecutiveLimit(2),
    TotalLimit(3, exempt="preempted"),
    TotalLimit(50, name="lifetime"),
    Backoff(0.5, max=2),
)
# Whether each attempt makes progress, and how it ends. Then the rule that gives up after the last one, if any.
HISTORIES = {
    "never runs": ([(False, "signal:KILL")] * 3, "consecutive"),
    "runs between kills": ([(True, "signal:KILL")] * 4, "total"),
    "preempted, then done": ([(True, "signal:TERM")] * 4 + [(False, "signal:KILL"), (True, None)], None),
}


class Crash(BaseException):
    pass


class Launcher(MemoryLauncher):
    """A live attempt takes two discards to stop, as a real one takes time."""

    def __init__(self):
        super().__init__()
        self.terminating = set()

    async def discard(self, key, *, through):
        if fresh := {n for n in self.alive(key) if through is None or n <= through} - self.terminating:
            self.terminating |= fresh
            return False
        return await super().discard(key, through=through)


class World:
    """A backend whose attempts follow a history. `at_edge` runs before and after every call to it."""

    new_store = MemoryStore  # tests/systems/postgres runs these tests on another

    def __init__(self, history, clock, at_edge, launcher=None):
        self.history, self.clock, self.at_edge = history, clock, at_edge
        self.store, self.launcher = self.new_store(), launcher or Launcher()
        self.failures, self.saved = {}, []

    def reconciler(self):
        return Reconciler(POLICY, store=Port(self, self.store), launcher=Port(self, self.launcher), rng=lambda: 0.5)

    def end_attempt(self):
        for n in self.launcher.alive("job")[-1:]:
            runs, code = self.history[(n - 1) % len(self.history)]
            if runs:
                self.launcher.progress("job")
            self.launcher.end("job", code and Failure(code))
            if code:
                self.failures[n] = KINDS[code]

    async def call(self, method, *arguments, **options):
        await self.at_edge(method.__name__)
        launched = len(self.launcher.launched)
        result = await method(*arguments, **options)
        assert len(self.launcher.alive("job")) <= 1, "two attempts are alive"
        if len(self.launcher.launched) > launched:
            assert self.launcher.launched.count(self.launcher.launched[-1]) == 1, "an attempt started twice"
            stored = await self.store.load("job")
            assert self.clock.utc() >= (stored.state.decision.retry_at or 0), "launched before its time"
        if method.__name__ == "save" and result:
            self.saved.append((await self.store.load("job")).state)
        await self.at_edge(method.__name__)
        return result

    def check_every_record(self):
        """Each record ever saved counts exactly the failures up to its attempt, and an end is never undone."""
        for state in self.saved:
            assert state.tallies == Counter(kind for n, kind in self.failures.items() if n <= state.counted)
        ended = [state.decision.final for state in self.saved]
        assert (ended, ended[-1]) == (sorted(ended), True)
        assert not self.launcher.alive("job")

    def check_outcome(self, rule):
        self.check_every_record()
        assert self.launcher.launched == [("job", n + 1) for n in range(len(self.history))]
        assert (self.saved[-1].decision.rule, self.saved[-1].decision.attempts) == (rule, len(self.failures))


class Port:
    def __init__(self, world, backend):
        self.world, self.backend = world, backend

    def __getattr__(self, name):
        return lambda *arguments, **options: self.world.call(getattr(self.backend, name), *arguments, **options)


async def run_with_faults(history, clock, faults, fault):
    """Returns the world, and how many edges were passed."""
    edges = itertools.count()

    async def at_edge(call):
        # An error of launch is the one that is classified and counted.
        if next(edges) in faults and (fault is Crash or call != "launch"):
            raise fault

    world = World(history, clock, at_edge)
    await world.store.add("job")
    while True:
        with contextlib.suppress(fault):
            if (wait := (await world.reconciler().reconcile("job")).requeue_after) is None:
                return world, next(edges)
            clock.advance(wait)
        world.end_attempt()


@pytest.mark.parametrize("fault", [Crash, ConnectionError])
@pytest.mark.parametrize("name", HISTORIES)
def test_a_fault_before_or_after_any_call_changes_nothing(name, fault, clock):
    history, rule = HISTORIES[name]

    async def main():
        _, edges = await run_with_faults(history, clock, (), fault)
        assert edges > 50
        for edge in range(edges):
            (await run_with_faults(history, clock, {edge}, fault))[0].check_outcome(rule)

    clock.run(main())


def test_a_second_crash_during_the_recovery_changes_nothing(clock):
    history, rule = HISTORIES["never runs"]

    async def main():
        _, edges = await run_with_faults(history, clock, (), Crash)
        for edge, gap in itertools.product(range(edges), range(1, 7)):
            (await run_with_faults(history, clock, {edge, edge + gap}, Crash))[0].check_outcome(rule)

    clock.run(main())


async def race(seed, history, clock, launcher=None, operator=None):
    """Three replicas, each paused or crashed at random around any call, while attempts end at random times."""
    rng = random.Random(seed)

    async def at_edge(call):
        await asyncio.sleep(rng.uniform(0, 8 if rng.random() < 0.03 else 0.05))
        if rng.random() < 0.02:
            raise Crash

    async def until_no_crash(act):
        while True:
            with contextlib.suppress(Crash):
                return await act(world.reconciler())

    async def replica():
        while (await until_no_crash(lambda it: it.reconcile("job"))).requeue_after is not None:
            await asyncio.sleep(rng.uniform(0, 1.5))

    async def operate():
        await asyncio.sleep(rng.uniform(0, 12))
        for act in operator or ():
            await until_no_crash(act)
            await asyncio.sleep(rng.uniform(0, 1))
        await replica()

    async def backend():
        while True:
            await asyncio.sleep(rng.uniform(0, 2))
            if rng.random() < 0.6:
                world.end_attempt()
            elif [n for n in world.launcher.alive("job") if history[(n - 1) % len(history)][0]]:
                world.launcher.progress("job")

    world = World(history, clock, at_edge, launcher)
    await world.store.add("job")
    ending = asyncio.create_task(backend())
    await asyncio.gather(replica(), replica(), replica(), *([operate()] if operator else []))
    ending.cancel()
    return world


@pytest.mark.parametrize("name", HISTORIES)
def test_three_racing_replicas_count_exactly(name, clock):
    history, rule = HISTORIES[name]
    for seed in range(25):
        clock.run(race(seed, history, clock)).check_outcome(rule)


def test_an_abort_among_racing_replicas_is_final_and_leaves_nothing_running(clock):
    rules = Counter()
    for seed in range(60):
        world = clock.run(race(seed, HISTORIES["never runs"][0], clock, operator=[lambda it: it.abort("job")]))
        world.check_every_record()
        rules[world.saved[-1].decision.rule] += 1
    assert set(rules) == {"aborted", "consecutive"}


def test_a_revival_among_racing_replicas_counts_afresh(clock):
    for seed in range(30):
        operator = [lambda it: it.abort("job"), lambda it: it.revive("job")]
        world = clock.run(race(seed, HISTORIES["never runs"][0], clock, operator=operator))
        changes = itertools.pairwise(world.saved)
        revived = next(after for before, after in changes if before.decision.final and not after.decision.final)
        assert world.launcher.launched[-3:] == [("job", revived.attempt + n) for n in range(3)]
        assert (world.saved[-1].decision.rule, world.saved[-1].tallies) == ("consecutive", {"system": 3})


def test_the_races_are_fierce_enough_to_need_the_fence(clock):
    class Unfenced(Launcher):
        async def launch(self, key, attempt):
            self._discarded.clear()
            await super().launch(key, attempt)

    with pytest.raises(AssertionError, match=r"two attempts are alive|started twice"):
        [clock.run(race(seed, HISTORIES["runs between kills"][0], clock, Unfenced())) for seed in range(25)]


def test_the_races_are_fierce_enough_to_need_compare_and_swap(clock, monkeypatch):
    async def save(self, key, data, *, version, swap=MemoryStore.save):
        return await swap(self, key, data, version=self._records[key].version)

    monkeypatch.setattr(MemoryStore, "save", save)
    with pytest.raises(AssertionError):
        [clock.run(race(seed, HISTORIES["never runs"][0], clock)).check_outcome("consecutive") for seed in range(25)]
