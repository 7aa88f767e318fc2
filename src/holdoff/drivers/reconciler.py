"""`Reconciler`: relaunches stored work under a policy.

It keeps nothing that matters in memory, so it may be woken at any time, by any number of replicas, and killed
between any two calls. `_advance` is the whole algorithm: each save or conflict starts it over.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable

import attrs

from holdoff import clock as clocks
from holdoff import telemetry
from holdoff.core import values
from holdoff.core.decision import GIVE_UP, NOTHING, RETRY, Decision
from holdoff.core.events import Aborted, Event, Failed, Progress, Started, Succeeded
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource, Random
from holdoff.core.state import State, StateError
from holdoff.drivers.arguments import source_of
from holdoff.drivers.launch_gates import LaunchGates
from holdoff.drivers.passage import health
from holdoff.drivers.ports import Launcher, Observation, Store, Stored
from holdoff.drivers.watchdog import AttemptTimeout, timed_out
from holdoff.readers.exceptions import read_for

_ROUNDS = 50  # saves and conflicts in one call, so that one key cannot keep its caller for ever
_GONE = Failure("launch:gone", "the attempt was launched, and has vanished")


@attrs.frozen
class Reconciled:
    """The standing decision, and the seconds until the next look: None once final and cleaned up."""

    decision: Decision
    requeue_after: float | None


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
        self._gates = LaunchGates(group, self._poll)
        self._on_abort: list[Callable[[str], None]] = []  # wakes each `run` under way

    async def reconcile(self, key: str) -> Reconciled:
        """Do whatever is due for the key. Errors of the store, `observe` and `discard` propagate, and cost no retry."""
        for _ in range(_ROUNDS):
            if (stored := await self._store.load(key)) is None:
                return await self._clean_up(key, NOTHING, through=None)
            state = _state_of(key, stored)
            outcome = await self._advance(self._source.current, key, state)
            if isinstance(outcome, Reconciled):
                return outcome
            await self._save(key, stored, state, outcome)
        return Reconciled(state.decision, 0.0)

    async def abort(self, key: str) -> Reconciled:
        """Give up on the key with rule `aborted`, unless it has already ended, and discard what runs."""
        await self._update(key, lambda state: self._step(self._source.current, state, Aborted()))
        for wake in self._on_abort:
            wake(key)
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
        from holdoff.drivers.loop import keep_reconciled

        await keep_reconciled(self, keys, workers, on_end)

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
        self._gates.not_alive(key)
        now, standing, n = self._now(), state.decision, state.attempt
        if standing.retry_at is not None and standing.delay is not None:
            expired = policy._expire(state, max(now, standing.retry_at))
            # A deadline interrupts no attempt, not even one whose launch a crash kept from being recorded.
            if expired is not state and await self._launcher.observe(key, n) is None:
                return expired
            if _stepped_back(key, standing.retry_at - standing.delay, now):
                return attrs.evolve(state, decision=attrs.evolve(standing, retry_at=now + standing.delay))
            if standing.retry_at > now:
                return Reconciled(standing, min(standing.retry_at - now, standing.delay or 1e-3))
        if wait := await self._gates.admit(policy, key, is_retry=standing.action is RETRY):
            cutoff = policy._cutoff(state)
            return Reconciled(standing, wait if cutoff is None or cutoff <= now else min(wait, cutoff - now))
        limit = asyncio.timeout(policy.attempt_timeout)
        try:
            async with limit:
                await self._launcher.launch(key, n)
        except Exception as error:
            late = AttemptTimeout(timed_out("attempt", policy.attempt_timeout))
            # No number: the launch may have happened, so the retry is this same attempt again.
            failed = self._step(policy, state, Failed(read_for(late if limit.expired() else error, True)))
            if failed.decision.action != "done":
                return failed
        return self._step(policy, state, Started(n))

    def _judge(self, policy: Policy, key: str, state: State, seen: Observation | None) -> State | Reconciled:
        n = state.attempt
        if seen is None:
            return self._step(policy, state, Failed(_GONE, n))
        if seen.phase == "succeeded":
            return self._step(policy, state, Succeeded(n))
        if seen.phase == "failed":
            assert seen.failure is not None
            failure = seen.failure
            if seen.started_at is not None and seen.finished_at is not None:
                failure = attrs.evolve(failure, ran_for=max(0.0, seen.finished_at - seen.started_at))
            return self._step(policy, state, Failed(failure, n))

        self._gates.alive(policy, key, progress=seen.phase == "running")
        if seen.phase == "running" and state.progress is None:
            return self._step(policy, state, Progress(n))
        now = self._now()
        age, wait = 0.0 if state.started_at is None else now - state.started_at, self._poll
        limits = {"attempt": policy.attempt_timeout, "progress": None if state.progress else policy.progress_timeout}
        for limit, what in sorted((limit, what) for what, limit in limits.items() if limit is not None):
            if _stepped_back(key, now - age, now):
                return attrs.evolve(state, started_at=now)
            if age >= limit:
                return self._step(policy, state, Failed(timed_out(what, limit), n))
            wait = min(wait, max(limit - age, 1e-3))
        return Reconciled(state.decision, wait)

    async def _clean_up(self, key: str, decision: Decision, through: int | None) -> Reconciled:
        if not await self._launcher.discard(key, through=through):
            return Reconciled(decision, self._poll)
        self._gates.forget(key)
        return Reconciled(decision, None)

    async def _count_live_attempts(self, keys: Iterable[str]) -> None:
        """Give attempts that an earlier controller launched their slots, before any new one can take them."""
        policy = self._source.current
        for key in keys if "concurrency" in policy.gates else ():
            with contextlib.suppress(Exception):  # reconciling the key will meet it again, and report it
                if (stored := await self._store.load(key)) and (state := stored.state).started > state.counted:
                    self._gates.alive(policy, key, progress=False)

    def _step(self, policy: Policy, state: State, event: Event) -> State:
        return policy.step(state, event, self._now(), self._rng)[0]

    async def _save(self, key: str, stored: Stored, before: State, after: State) -> bool:
        if not await self._store.save(key, after.to_json(), version=stored.version):
            return False
        # Only the replica whose write won reports it, so each decision is reported at most once.
        policy, decision = self._source.current, after.decision
        counted = decision.attempts > before.decision.attempts
        if counted or decision.final:
            self._gates.ended(policy, key, health(decision) if counted or decision.action != GIVE_UP else None)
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
