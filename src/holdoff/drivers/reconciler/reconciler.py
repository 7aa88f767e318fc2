"""`Reconciler`: relaunches stored work under a policy.

It keeps nothing that matters in memory, so it may be woken at any time, by any number of replicas, and killed
between any two calls. `_advance` is the whole algorithm: each save or conflict starts it over.
"""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from math import inf
from typing import Any

import attrs

from holdoff import clock as clocks
from holdoff import telemetry
from holdoff.core import values
from holdoff.core.classify import judges_clean_exit
from holdoff.core.decision import DONE, GIVE_UP, NOTHING, Decision
from holdoff.core.events import Aborted, Event, Failed, Progress, Started, Succeeded
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource, Random, give_up, plan_of
from holdoff.core.state import State, StateError
from holdoff.drivers.arguments import source_of
from holdoff.drivers.gatekeeper import Gatekeeper
from holdoff.drivers.reconciler.loop import Loop, only_our_own_cancels
from holdoff.drivers.reconciler.ports import Launcher, Observation, Reconciled, Store, Stored, key_text
from holdoff.engine.admission import counts_running
from holdoff.engine.timeouts import next_timeout
from holdoff.readers.exceptions import read

_ROUNDS = 50  # saves and conflicts in one call, so that one key cannot keep its caller for ever
_GONE = Failure("launch:gone", "the attempt was launched, and has vanished")
_CLEAN_EXIT = Failure("exit:0")


class Reconciler:
    """Keeps at most one attempt of each key alive, and counts each failure once.

    `wanted(key)` says whether the work is still needed. `poll` is how often to look at a live attempt, and
    `group(key)` names a key's group for a concurrency limit. `clock` gives UTC seconds.
    """

    def __init__(
        self,
        policy: PolicySource,
        *,
        store: Store,
        launcher: Launcher,
        wanted: Callable[[str], Awaitable[bool]] | None = None,
        clock: Callable[[], float] | None = None,
        rng: Random = None,
        poll: values.Duration = 1.0,
        group: Callable[[str], Hashable] | None = None,
    ) -> None:
        _require_methods("store", store, "load", "save")
        _require_methods("launcher", launcher, "launch", "observe", "discard")
        self._source, self._store, self._launcher, self._wanted = source_of(policy), store, launcher, wanted
        self._now, self._rng = clock or (lambda: clocks.current.utc()), rng
        self._poll: float = values.named("poll", values.positive_duration)(poll)
        self._loops: list[Loop] = []  # one for each `run` under way
        self._wake = functools.partial(_wake, self._loops)  # not a method, which would keep a dropped one alive
        self._gates, self._group_of = Gatekeeper(policy, poll=poll, on_wake=self._wake), group or (lambda key: None)

    async def reconcile(self, key: str) -> Reconciled:
        """Do whatever is due for the key. Errors of the store, `observe` and `discard` propagate, and cost no retry."""
        for _ in range(_ROUNDS):
            if (stored := await self._store.load(key)) is None:
                return await self._clean_up(key, NOTHING, through=None)
            state = _state_of(key, stored)
            try:
                outcome = await self._advance(self._source.current, key, state)
                if isinstance(outcome, Reconciled):
                    return outcome
                await self._save(key, stored, state, outcome)
            except BaseException:
                if state.started < state.attempt:  # no launch is on record, so the next look passes the gates again
                    self._gates.release(key)
                raise
        return Reconciled(state.decision, 0.0)

    async def abort(self, key: str) -> Reconciled:
        """Give up on the key with rule `aborted`, unless it has already ended, and discard what runs."""
        await self._update(key, lambda state: self._step(self._source.current, state, Aborted()))
        self._wake(key)  # or it would sleep out its backoff
        return await self.reconcile(key)

    async def revive(self, key: str) -> bool:
        """Undo a give-up: counts are cleared, and attempt numbers keep rising. False if it had not given up."""

        def revived(state: State) -> State:
            return State(state.attempt, state.attempt) if state.decision.action is GIVE_UP else state

        return await self._update(key, revived)

    async def run(
        self,
        keys: Iterable[str] | AsyncIterable[str],
        *,
        workers: int = 20,
        on_end: Callable[[str, Decision], object] | None = None,
    ) -> None:
        """Keep keys reconciled until all have ended and are cleaned up, calling `on_end` for each.

        `keys` may be a watch: each key that it yields is looked at at once. A key whose `reconcile` raises is
        tried again with backoff. One whose record is damaged is left alone, and its error raised at the end.
        """
        if isinstance(keys, str):
            raise TypeError("keys must be a collection of keys, not one string")
        loop, listed = Loop(self.reconcile, workers, on_end), list[str]()
        self._loops.append(loop)
        try:
            if not isinstance(keys, AsyncIterable):
                keys = listed = list(map(key_text, keys))
                await self._adopt_live_attempts(listed)
            await loop.run(keys)
        finally:
            self._loops.remove(loop)
            for key in (*listed, *loop.unfinished):  # their attempts go on, for the next controller to count
                if not any(key in other.unfinished for other in self._loops):
                    self._gates.release(key)

    async def _advance(self, policy: Policy, key: str, state: State) -> State | Reconciled:
        """The state to save, or else when to look again."""
        n = state.attempt
        if state.decision.final:
            return await self._clean_up(key, state.decision, through=n)
        if n > 1 and not await self._launcher.discard(key, through=n - 1):
            return Reconciled(state.decision, self._poll)
        if self._wanted is not None and not await self._wanted(key):
            return self._step(policy, state, Aborted())
        if state.started < n:
            return await self._launch(policy, key, state)
        return self._judge(policy, key, state, await self._launcher.observe(key, n))

    async def _launch(self, policy: Policy, key: str, state: State) -> State | Reconciled:
        now, standing, n, plan = self._now(), state.decision, state.attempt, plan_of(policy)
        if standing.retry_at is not None and standing.delay is not None:
            if standing.retry_at > now:
                self._gates.release(key)  # the last attempt is gone, and a backoff holds nothing
            # A deadline interrupts no attempt, not even one whose launch a crash kept from being recorded.
            missed = plan.missed(standing.kind, state.since, max(now, standing.retry_at))
            if missed and await self._launcher.observe(key, n) is None:
                return give_up(state, *missed)
            if _stepped_back(key, standing.retry_at - standing.delay, now):
                return attrs.evolve(state, decision=attrs.evolve(standing, retry_at=now + standing.delay))
            if standing.retry_at > now:
                return Reconciled(standing, min(standing.retry_at - now, standing.delay or 1e-3))
        if wait := await self._gates.admit_async(key, standing.attempts + 1, group=self._group_of(key)):
            left = plan.cutoff(standing.kind, state.since) - now
            return Reconciled(standing, left if 0 < left < wait else wait)
        limit = asyncio.timeout(policy.attempt_timeout)
        try:
            async with limit:
                await self._launcher.launch(key, n)
        except Exception as error:
            raised = next_timeout(policy, progressed=True).error() if limit.expired() else error
            # No number: the launch may have happened, so the retry is this same attempt again.
            failed = self._step(policy, state, Failed(read(raised)))
            if failed.decision.action != "done":
                return failed
        return self._step(policy, state, Started(n))

    def _judge(self, policy: Policy, key: str, state: State, seen: Observation | None) -> State | Reconciled:
        n = state.attempt
        if seen is None:
            return self._step(policy, state, Failed(_GONE, n))
        if seen.phase == "succeeded":
            if not judges_clean_exit(policy.classify):
                return self._step(policy, state, Succeeded(n))
            seen = attrs.evolve(seen, phase="failed", failure=_CLEAN_EXIT)
        if seen.phase == "failed":
            assert seen.failure is not None
            failure = seen.failure
            if seen.started_at is not None or state.progress:
                self._gates.progress(key)
            if seen.started_at is not None and seen.finished_at is not None:
                failure = attrs.evolve(failure, ran_for=max(0.0, seen.finished_at - seen.started_at))
            return self._step(policy, state, Failed(failure, n))

        self._gates.adopt(key, group=self._group_of(key))  # an earlier controller may have launched it
        if seen.phase == "running" or state.progress:
            self._gates.progress(key)
            if state.progress is None:
                return self._step(policy, state, Progress(n))
        now, timeout = self._now(), next_timeout(policy, progressed=state.progress is not None)
        age = 0.0 if state.started_at is None else now - state.started_at
        if timeout.seconds < inf and _stepped_back(key, now - age, now):
            return attrs.evolve(state, started_at=now)
        if age >= timeout.seconds:
            return self._step(policy, state, Failed(timeout.failure(), n))
        return Reconciled(state.decision, min(self._poll, max(timeout.seconds - age, 1e-3)))

    async def _clean_up(self, key: str, decision: Decision, through: int | None) -> Reconciled:
        if not await self._launcher.discard(key, through=through):
            return Reconciled(decision, self._poll)
        self._gates.release(key)
        return Reconciled(decision, None)

    async def _adopt_live_attempts(self, keys: Iterable[str]) -> None:
        """Give attempts that an earlier controller launched their slots, before any new one can take them."""
        for key in keys if counts_running(self._source.current) else ():
            # Reconciling the key will meet any error again, and report it.
            with contextlib.suppress(Exception), only_our_own_cancels():
                if (stored := await self._store.load(key)) and (state := stored.state).started > state.counted:
                    self._gates.adopt(key, group=self._group_of(key))

    def _step(self, policy: Policy, state: State, event: Event) -> State:
        return policy.step(state, event, self._now(), self._rng)[0]

    async def _save(self, key: str, stored: Stored, before: State, after: State) -> bool:
        if not await self._store.save(key, after.to_json(), version=stored.version):
            return False
        # Only the replica whose write won reports it, so each decision is reported at most once.
        policy, decision = self._source.current, after.decision
        counted = decision.attempts > before.decision.attempts
        if counted or decision.final:
            self._gates.release(key, decision if counted or decision.action is DONE else None, stopping=True)
        if decision.action is GIVE_UP:
            telemetry.gave_up(policy.name, decision, key)
        elif counted:
            telemetry.retried(policy.name, decision, key)
            clocks.current.note_wait(decision.delay or 0.0)
        return True

    async def _update(self, key: str, change: Callable[[State], State]) -> bool:
        """Whether `change` had anything to change."""
        for _ in range(_ROUNDS):
            if (stored := await self._store.load(key)) is None:
                return False
            before = _state_of(key, stored)
            if (after := change(before)) is before:
                return False
            if await self._save(key, stored, before, after):
                return True
        raise RuntimeError(f"key {key!r}: the store refused {_ROUNDS} writes in a row as conflicts")


def _wake(loops: list[Loop], key: Any) -> None:
    for loop in list(loops):
        loop.wake(key)


def _require_methods(role: str, port: object, *names: str) -> None:
    for name in names:
        if not callable(getattr(port, name, None)):
            raise TypeError(f"the {role} has no {name} method: it is a {type(port).__name__}")


def _stepped_back(key: str, recorded_at: float, now: float) -> bool:
    """Whether the record comes from the future. Its wait then starts again, so that it is never longer than decided."""
    if recorded_at <= now + 1e-3:
        return False
    telemetry.logger.warning("the clock is %s behind the record of %r", values.spell(recorded_at - now), key)
    return True


def _state_of(key: str, stored: Stored) -> State:
    try:
        return stored.state
    except StateError as error:
        raise StateError(f"key {key!r}: {error}") from None
