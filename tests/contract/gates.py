"""The gates. To add one, subclass `Gate` or the nearest entry, and list it in `ALONE`."""

import asyncio
import contextlib
import functools
import tempfile
from pathlib import Path

import aiolimiter
import attrs
import pytest

import holdoff
from holdoff.testing import VirtualClock
from tests.plugins import install
from tests.support import Flaky

NEVER = 86400.0  # seconds: longer than any case lasts
OTHERS_RULES = holdoff.Classify(transient=ConnectionError), holdoff.TotalLimit(99), holdoff.Backoff(0)


class Gate:
    """One gate for the length of one case. `self.it` is the real one."""

    role = None  # its key in `policy.gates` and in a policy's `gates` table, and the rule under which it gives up
    place = None  # its key in `policy.gates`, if that is not its role
    refuses = False  # when shut; otherwise it makes an attempt wait
    stops_first_attempts = True
    opens_by_itself = False  # `shut_for` seconds after it was shut; otherwise at `open`
    bears_failures = True  # a few failed attempts do not shut it
    widens = False  # `widen` and a reload let a waiter through
    admits = None  # attempts at once, if it makes the rest wait
    shuts = True  # a situation can make it hold an attempt back
    with_hooks = True  # False leaves out cases that would tell no more than another entry's
    one_loop = False  # it works only on the test's own event loop
    real_time = False  # a server keeps its time, so the virtual clock will not do
    threads = ()  # parts of the names of threads that it may leave running

    def __init__(self, rig, shut_for=NEVER):
        self.rig, self.shut_for = rig, shut_for
        self.it = self.shut_at = None

    def make(self):
        raise NotImplementedError

    def toml(self):
        """The same as `make`, as the value of the policy's key `role`."""
        raise NotImplementedError

    async def prepare(self):
        """Before the work starts."""

    async def shut(self):
        raise NotImplementedError

    async def open(self):
        """Only if it does not open by itself."""
        raise NotImplementedError

    def widen(self):
        """Change what `toml` says."""
        raise NotImplementedError

    async def assert_free(self):
        """The work holds nothing of it, and was charged no more than it used. Safe to repeat."""
        raise NotImplementedError

    @functools.cached_property
    def alone(self):
        """A policy for other traffic, which retries for as long as this gate lets it."""
        return holdoff.Policy(self.it, *OTHERS_RULES)

    def send(self, answer):
        """Make another call through the gate. Returns how many of its attempts got through."""
        work = Flaky(answer)
        with contextlib.suppress(ConnectionError, KeyError, holdoff.FailureError):
            holdoff.retry(self.alone)(work)()
        return work.calls


class Holders:
    """Other calls, which stay inside a gate until they are let go."""

    def __init__(self, gate, count, group=None):
        self.inside, self._go = 0, asyncio.Event()
        stay = holdoff.retry(gate.alone, group=lambda: group)(self._stay)
        self._tasks = [gate.rig.spawn(stay()) for _ in range(count)]

    async def _stay(self):
        self.inside += 1
        await self._go.wait()

    def let_go(self):
        self._go.set()

    async def leave(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)


class Bucket(Gate):
    role, opens_by_itself, widens, admits = "limiter", True, True, 6
    CRUMB = 0.05  # of a token

    def make(self):
        return holdoff.TokenBucket(1 / self.shut_for, self.admits)

    def toml(self):
        return f"{{ rate = {1 / self.shut_for}, burst = {self.admits} }}"

    async def prepare(self):
        self._note(self.admits)

    async def shut(self):
        await self._drain()

    def widen(self):
        self.shut_for, self._noted_at = self.rig.soon, float("inf")  # what it earns from here is not counted on

    async def assert_free(self):
        assert not self.in_debt(), "a token is owed"
        earned = max(0.0, self.rig.now() - self._noted_at) / self.shut_for
        expected = min(self.admits, self._had + earned) - (self.rig.sent - self._sent)
        left = await self._drain()
        lost = max(self.rig.maybe_sent, self.rig.may_lose_a_token)
        assert left > expected - lost - 0.5, "a token was taken, and no attempt was sent"
        if self.shut_for == NEVER:
            assert left < expected + 0.5, "an attempt was sent without a token"

    def in_debt(self):
        return self.it.reserve(0) > self.shut_for / 2  # not 0: a timer may fire a little early

    async def take(self, tokens):
        return self.it.try_acquire(tokens)

    async def _drain(self):
        taken = 0
        for tokens in (1, 0.25, self.CRUMB):
            while await self.take(tokens):
                taken += tokens
        self._note(0)
        return taken

    def _note(self, tokens):
        self._had, self._sent, self._noted_at = tokens, self.rig.sent, self.rig.now()


class SecondBucket(Bucket):
    """Beside another limiter. It weighs attempts and hears of their outcomes, which takes other paths."""

    role, place = "tokens", "limiter.tokens"
    with_hooks = False

    def make(self):
        return holdoff.TokenBucket(1 / self.shut_for, self.admits, weighted=True, pause_on_hint=True, name=self.role)

    def toml(self):
        return super().toml().replace("{", '{ type = "limiter", weighted = true, pause_on_hint = true,')


class Aiolimiter(Bucket):
    one_loop = True
    widens = False  # its settings are fixed, so a reload makes another

    def make(self):
        return aiolimiter.AsyncLimiter(self.admits, self.admits * self.shut_for)

    def toml(self):
        return f'{{ backend = "aiolimiter", rate = {1 / self.shut_for}, burst = {self.admits} }}'

    def in_debt(self):
        return False  # it gives no credit

    async def take(self, tokens):
        if free := self.it.has_capacity(tokens):
            await self.it.acquire(tokens)
        return free


class Budget(Gate):
    role, refuses, stops_first_attempts = "budget", True, False
    _spent = False

    def make(self):
        return holdoff.RetryBudget(ratio=4, floor=0, window=NEVER)

    def toml(self):
        return f"{{ ratio = 4, floor = 0, window = {NEVER} }}"

    async def shut(self):
        self._spend()

    async def open(self):
        for _ in range(8):
            self.send("ok")

    async def assert_free(self):
        if self._spent:
            await self.open()
            assert self._spend() > 0, "successes did not open it again"
        else:
            assert self._spend() >= self.retries_left(), "it was charged for more than the failures"

    def retries_left(self):
        """At least, for one more call."""
        return 4 * (1 + bool(self.rig.sent)) - len(self.rig.service.answers)

    def _spend(self):
        self._spent = True
        return self.send(ConnectionError) - 1


class GrpcBudget(Budget):
    def make(self):
        return holdoff.GrpcBudget(max_tokens=8, token_ratio=1)

    def toml(self):
        return "{ max_tokens = 8, token_ratio = 1 }"

    def retries_left(self):
        return 3 - self.rig.service.failures


class PacedBudget(Gate):
    """Only a crowd of failing calls shuts it, and then not for long. tests/drivers/test_default_budget.py has those."""

    role, shuts = "budget", False

    def make(self):
        return holdoff.PacedBudget()

    def toml(self):
        return '{ type = "paced" }'

    async def assert_free(self):
        gate = self.it
        await self.rig.until(lambda: not (gate._line or gate._served or gate._running), "it hears that the work ended")


class Breaker(Gate):
    role, refuses, opens_by_itself = "breaker", True, True

    def make(self):
        return holdoff.CircuitBreaker(min_calls=4, open_for=self.shut_for, probes=1)

    def toml(self):
        return f"{{ min_calls = 4, open_for = {self.shut_for}, probes = 1 }}"

    async def shut(self):
        self.trip()

    async def assert_free(self):
        if self.it.state == "open":
            assert self.shut_at is not None, "the work opened the breaker"
        else:
            assert self.send(KeyError), "the probe's place is held"  # a fatal failure leaves it as it is

    def trip(self):
        self.send(ConnectionError)


class HalfOpenBreaker(Breaker):
    """The work is its one probe. It is shut while another call is."""

    opens_by_itself = bears_failures = False
    _probe = None

    async def prepare(self):
        with VirtualClock(start=self.rig.now() - NEVER - 1):  # so long ago that it is half open now
            self.trip()
        assert self.it.state == "half_open"

    async def shut(self):
        self._probe = Holders(self, 1)
        await self.rig.until(lambda: self._probe.inside, "the other probe starts")

    async def open(self):
        self._probe.let_go()

    async def assert_free(self):
        if self._probe:
            await self._probe.leave()
        assert self.it.state != "open", "the work opened the breaker"
        await super().assert_free()


class Slots(Gate):
    role, widens, admits = "concurrency", True, 2
    holders = None

    def make(self):
        return holdoff.ConcurrencyLimit(self.admits)

    def toml(self):
        return f"{{ limit = {self.admits} }}"

    async def shut(self):
        """If an attempt has a slot, the last holder is next in line for it."""
        self.holders = Holders(self, self.admits, self.rig.driver.group)
        await self.rig.until(lambda: self.holders.inside, "another call takes a slot")

    async def open(self):
        self.holders.let_go()

    def widen(self):
        self.admits += 1

    async def assert_free(self):
        if self.holders:
            await self.holders.leave()
        holders = Holders(self, self.admits + 1, self.rig.driver.group)
        await self.rig.until(lambda: holders.inside >= self.admits, "every slot is free")
        assert holders.inside == self.admits, "a slot was given back twice"
        await holders.leave()


class GroupSlots(Slots):
    def make(self):
        return holdoff.ConcurrencyLimit(self.admits, per_group=True)

    def toml(self):
        return f"{{ limit = {self.admits}, per_group = true }}"

    async def prepare(self):
        others = Holders(self, self.admits, "another group")  # full throughout, which must not matter
        await self.rig.until(lambda: others.inside == self.admits, "another group is full")


class AdaptiveSlots(Slots):
    """Its bounds hold it still, so that slots can be counted."""

    def make(self):
        return holdoff.AdaptiveConcurrency(floor=self.admits, ceiling=self.admits)

    def toml(self):
        return f'{{ type = "adaptive", floor = {self.admits}, ceiling = {self.admits} }}'


class AdaptiveRate(Gate):
    """It holds nothing back until another call is throttled, which brings it down to its floor."""

    role, opens_by_itself, widens = "limiter", True, True

    def make(self):
        return holdoff.AdaptiveRate(floor=1 / self.shut_for)

    def toml(self):
        return f'{{ type = "adaptive", floor = {1 / self.shut_for} }}'

    async def shut(self):
        """The retry takes the one token that the new limit starts with."""
        rules = holdoff.Classify(throttled=ConnectionError), holdoff.TotalLimit(1), holdoff.Backoff(0)
        with contextlib.suppress(ConnectionError):
            holdoff.retry(holdoff.Policy(self.it, *rules))(Flaky(ConnectionError))()

    def widen(self):
        self.shut_for = self.rig.soon

    async def assert_free(self):
        if self.shut_at is None:
            assert self.it.limit == float("inf"), "the work set a limit, and was never throttled"
        else:
            await self.rig.until(lambda: not self.it._search.bucket._tokens.line, "no place in the line is held")


@attrs.define
class Turnstile(holdoff.Gate):
    """A plug-in that makes attempts wait, in line, while `limit` others are inside."""

    limit: int

    _inside: set = attrs.field(init=False, factory=set)
    _line: dict = attrs.field(init=False, factory=dict)

    def admit(self, request, now):
        if request in self._inside or len(self._inside) < self.limit or request.running:
            self._inside.add(request)
            return _Turn(self)
        if request.queues:
            self._line[request] = None
        return holdoff.Wait()

    def withdraw(self, request, now):
        self._line.pop(request, None)
        self._inside.discard(request)
        self.retuned(now)

    def retuned(self, now):
        while self._line and len(self._inside) < self.limit:
            del self._line[waiter := next(iter(self._line))]
            if waiter.wake():
                self._inside.add(waiter)


@attrs.define
class _Turn(holdoff.Permit):
    gate: Turnstile
    lasting = True

    def release(self, request, outcome, now):
        self.gate.withdraw(request, now)


@attrs.define
class Fuse(holdoff.Gate):
    """A plug-in that refuses for `rest` seconds after four failures in a row."""

    refuses = True

    rest: float

    failures: int = attrs.field(init=False, default=0)
    blown_until: float = attrs.field(init=False, default=-NEVER)

    def admit(self, request, now):
        return holdoff.Refusal(self.blown_until - now, "blown") if now < self.blown_until else _Current(self)


@attrs.define
class _Current(holdoff.Permit):
    fuse: Fuse

    def release(self, request, outcome, now):
        if outcome is not None and outcome.healthy is not None:
            self.fuse.failures = 0 if outcome.healthy else self.fuse.failures + 1
            if self.fuse.failures == 4:
                self.fuse.failures, self.fuse.blown_until = 0, now + self.fuse.rest


class PlugIn(Gate):
    """It has an entry point from when a file first names it, to the end of the case."""

    _is_installed = False

    def toml(self):
        if not self._is_installed:
            folder = Path(self.rig.stack.enter_context(tempfile.TemporaryDirectory()))
            monkeypatch = self.rig.stack.enter_context(pytest.MonkeyPatch.context())
            install(monkeypatch, folder, {"holdoff.gates": {self.role: type(self.make())}}, name=self.role)
            self._is_installed = True
        return self.settings()


class WaitingPlugIn(PlugIn, Slots):
    role, settings = "turnstile", Slots.toml

    def make(self):
        return Turnstile(self.admits)


class RefusingPlugIn(PlugIn):
    role, refuses, opens_by_itself = "fuse", True, True

    def make(self):
        return Fuse(self.shut_for)

    def settings(self):
        return f"{{ rest = {self.shut_for} }}"

    async def shut(self):
        self.send(ConnectionError)

    async def assert_free(self):
        assert self.shut_at is not None or self.send(KeyError), "the work blew the fuse"


class Hedge(Gate):
    """Every attempt is a race, in which no copy is due until a situation calls `send_copies`."""

    role, shuts = "hedge", False

    def make(self):
        return holdoff.Hedge(NEVER)

    def toml(self):
        return f"{{ after = {NEVER} }}"

    def send_copies(self):
        self.it.after = self.rig.soon

    async def assert_free(self):
        """It holds nothing. The gates behind it show whether each send's permits came back."""


ALONE = [Bucket, Aiolimiter, Budget, GrpcBudget, Breaker, HalfOpenBreaker, Slots, GroupSlots]
ALONE += [PacedBudget, AdaptiveRate, AdaptiveSlots, WaitingPlugIn, RefusingPlugIn]

# By name. Gates that are together are listed in the order in which an attempt passes them.
GATES = {
    "no_gate": (),
    **{gate.__name__: (gate,) for gate in ALONE},
    "all": (Slots, Breaker, Budget, Bucket),
    "paced": (PacedBudget, Slots, Bucket),
    "limiters": (Bucket, SecondBucket),
    "hedged": (Hedge, Slots, Bucket),
    "all_half_open": (GroupSlots, HalfOpenBreaker, GrpcBudget, Bucket),
}
