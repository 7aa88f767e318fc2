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
from holdoff import loops, telemetry
from holdoff.core import values
from holdoff.core.classify import Classify, judges_clean_exit
from holdoff.core.decision import DONE, GIVE_UP, NOTHING, Decision
from holdoff.core.events import Event, Failed, Progress, Started, Succeeded
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy, PolicySource, Random, give_up, plan_of
from holdoff.core.state import State
from holdoff.drivers.arguments import check_functions, source_of
from holdoff.drivers.gatekeeper import DRIVER, Gatekeeper
from holdoff.drivers.reconciler import claims, records
from holdoff.drivers.reconciler.loop import ReconcileLoop
from holdoff.drivers.reconciler.ports import (
    Launcher,
    Observation,
    Reconciled,
    Store,
    Stored,
    Unwanted,
    changes_of,
    key_text,
    only_our_own_cancels,
    optional_method,
)
from holdoff.drivers.reconciler.records import state_of
from holdoff.drivers.reconciler.stats import KeyStats
from holdoff.engine.admission import counts_running
from holdoff.engine.timeouts import Timeout, next_timeout
from holdoff.readers.exceptions import read

_LONGEST_HISTORY = 1000
_GONE = Failure("launch:gone", "the attempt was launched, and has vanished")
_CLEAN_EXIT = Failure("exit:0")
_UNWANTED = Unwanted("it is no longer wanted")

PolicyForKey = Callable[[str], PolicySource | Awaitable[PolicySource]]


class Reconciler:
    """Relaunches work that runs elsewhere, such as pods or processes, and keeps its counts in a store.

    It keeps at most one attempt of each key alive, and counts each failure once.

    `policy` may be a function, sync or async, from a key to its own. `wanted(key)` says whether the work is still
    needed. `poll` is how often to look at a live attempt, and `group(key)` names a key's group for the gates.
    `cost(key)` is what each launch takes from a weighted limiter.
    `history` is how many recent attempts a key's record keeps. `clock` gives UTC seconds.
    """

    def __init__(
        self,
        policy: PolicySource | PolicyForKey,
        *,
        store: Store,
        launcher: Launcher,
        wanted: Callable[[str], Awaitable[bool | Unwanted]] | None = None,
        clock: Callable[[], float] | None = None,
        rng: Random = None,
        poll: values.Duration = 1.0,
        group: Callable[[str], Hashable] | None = None,
        cost: Callable[[str], float] | None = None,
        history: int = records.KEPT,
    ) -> None:
        _need_asyncio()
        _require_methods("store", store, "load", "save")
        _require_methods("launcher", launcher, "launch", "observe", "discard")
        self._policy_for: Any = policy if callable(policy) and not hasattr(policy, "current") else None
        self._source = Policy(Classify(), endless=True) if self._policy_for else source_of(policy)
        self._store, self._launcher, self._wanted = store, launcher, wanted
        self._after_reconcile = optional_method(store, "after_reconcile")
        self._now, self._rng = clock or (lambda: clocks.current.utc()), rng
        self._poll: float = values.named("poll", values.positive_duration)(poll)
        self._kept: int = values.named("history", _history_length)(history)
        self._place = claims.place_of(launcher)
        self._machine: str = _optional_value(launcher, "place", str, "")
        self._patience: float = _optional_value(launcher, "progress_timeout", int | float, inf)
        self._loops: list[ReconcileLoop] = []  # one for each `run` under way
        self._wake = functools.partial(_wake, self._loops)  # not a method, which would keep a dropped one alive
        self._gates = Gatekeeper(self._source, poll=poll, on_wake=self._wake)
        check_functions(cost=cost)
        self._cost_of = cost or (lambda key: 1)
        self._group_of, self._stats = group or (lambda key: None), KeyStats(self._now)

    async def reconcile(self, key: str) -> Reconciled:
        """Do whatever is due for the key. Errors of the store, `observe` and `discard` propagate, and cost no retry."""
        return await self._look(key, patience=0.0)

    async def abort(self, key: str, reason: str = "") -> Reconciled:
        """Give up on the key with rule `aborted`, unless it has ended or just succeeded, and discard what runs."""
        _require_text("reason", reason)
        for _ in range(records.ROUNDS):
            if (stored := await self._store.load(key)) is None or (state := state_of(key, stored)).decision.final:
                break
            policy = await self._policy(key)
            try:
                after = await self._called_off(policy, key, state, reason)
            except Exception:  # a launcher that is down must not keep the abort from being recorded
                after = records.aborted(state, self._now(), reason, self._kept)
            if await self._save(policy, key, stored, state, after):
                break
        else:
            raise records.too_many_conflicts(key)
        self._wake(key)  # or it would sleep out its backoff
        return await self.reconcile(key)

    async def revive(self, key: str, reason: str = "") -> bool:
        """Undo a give-up: counts are cleared, and attempt numbers keep rising. False if it had not given up."""
        _require_text("reason", reason)
        is_revived = await records.update(
            self._store, key, lambda state: records.revived(state, self._now(), reason, self._kept)
        )
        if is_revived:
            self._wake(key)
        return is_revived

    async def run(
        self,
        keys: Iterable[str] | AsyncIterable[str] | None = None,
        *,
        workers: int = 20,
        on_end: Callable[[str, Decision], object] | None = None,
    ) -> None:
        """Keep keys reconciled until all have ended and are cleaned up, calling `on_end` for each.

        `keys` may be a watch: each key that it yields is looked at at once. With no `keys`, it serves all that the
        store has and gains, until it is cancelled. A key whose `reconcile` raises is tried again with backoff. One
        whose record is damaged is left alone, and its error raised at the end.
        """
        _need_asyncio()
        if isinstance(keys, str):
            raise TypeError("keys must be a collection of keys, not one string")
        store: Any = self._store
        if (for_ever := keys is None) and not (hasattr(store, "keys") and changes_of(store)):
            raise TypeError(f"give run the keys: a {type(store).__name__} has no keys() and changes() to list them")
        loop, listed = ReconcileLoop(self._look, self._store, self._launcher, workers, on_end), list[str]()
        self._loops.append(loop)
        try:
            if not isinstance(keys, AsyncIterable):
                keys = listed = list(map(key_text, await store.keys() if keys is None else keys))
                await self._adopt_live_attempts(listed)
            await loop.run(keys, for_ever)
        finally:
            self._loops.remove(loop)
            for key in (*listed, *loop.unfinished):  # their attempts go on, for the next controller to count
                if not any(key in other.unfinished for other in self._loops):
                    self._gates.release(key)
                    self._stats.forget(key)

    async def _look(self, key: str, patience: float) -> Reconciled:
        try:
            policy, state, result = await self._rounds(key, patience)
            if self._after_reconcile is not None and await self._after_reconcile(key, result):
                result = attrs.evolve(result, requeue_after=0.0)
        except Exception as error:
            self._stats.note_error(key, error)
            raise
        self._stats.note(key, policy, state, result)
        return result

    async def _rounds(self, key: str, patience: float) -> tuple[Policy | None, State, Reconciled]:
        policy = None
        for _ in range(records.ROUNDS):
            if (stored := await self._store.load(key)) is None:
                return None, State(), await self._clean_up(key, NOTHING, through=None)
            if (state := state_of(key, stored)).decision.final:
                if (result := await self._wind_up(key, stored, state)) is None:
                    continue
                return None, state, result
            try:
                policy = await self._policy(key)
                outcome = await self._advance(policy, key, state, max(self._poll, patience), stored.paused_until)
                if isinstance(outcome, Reconciled):
                    return policy, state, outcome
                await self._save(policy, key, stored, state, outcome)
            except BaseException:
                if state.started < state.attempt:  # no launch is on record, so the next look passes the gates again
                    self._gates.release(key)
                raise
        return policy, state, Reconciled(state.decision, 0.0, "waiting")

    async def _policy(self, key: str) -> Policy:
        if self._policy_for is None:
            return self._source.current
        found = self._policy_for(key)
        policy = source_of(await found if isinstance(found, Awaitable) else found).current
        if "hedge" in policy.gates:
            DRIVER.warn_of_hedge(policy.name)
        return policy

    async def _advance(
        self, policy: Policy, key: str, state: State, poll: float, paused_until: float | None
    ) -> State | Reconciled:
        """The state to save, or else when to look again."""
        n = state.attempt
        if claims.is_elsewhere(state, self._place):
            raise claims.refusal(key, state, self._place)
        if n > 1 and not await self._launcher.discard(key, through=n - 1):
            stopping = await self._stopping(key, state.decision)
            is_in_the_way = state.started < n and (state.decision.retry_at or 0.0) <= self._now()
            return self._once_noted(state, stopping, stopping=True) if is_in_the_way else stopping
        if self._wanted is not None and not (answer := await self._wanted(key)):
            unwanted = answer if isinstance(answer, Unwanted) else _UNWANTED
            if not unwanted.for_now:
                return await self._called_off(policy, key, state, unwanted.reason)
            if state.started < n:
                self._gates.release(key)
                held = Reconciled(state.decision, poll, "held", "wanted", Failure("launch:Held", unwanted.reason))
                return self._once_noted(state, held, by="wanted")
        if state.started < n:
            return await self._launch(policy, key, state, poll, paused_until)
        timeout = self._timeout(policy, state).seconds
        is_overdue = state.started_at is not None and self._now() - state.started_at >= timeout
        seen = await (self._observe_fresh(key, n) if is_overdue else self._launcher.observe(key, n))
        return self._judge(policy, key, state, seen, poll)

    async def _observe_fresh(self, key: str, attempt: int) -> Observation | None:
        observe = optional_method(self._launcher, "observe_fresh") or self._launcher.observe
        seen: Observation | None = await observe(key, attempt)
        return seen

    async def _called_off(self, policy: Policy, key: str, state: State, reason: str) -> State:
        """Aborted, unless the attempt has succeeded while nobody was looking."""
        is_ours = not claims.is_elsewhere(state, self._place)
        seen = await self._observe_fresh(key, state.attempt) if is_ours else None
        if seen is not None and seen.phase == "succeeded" and not judges_clean_exit(policy.classify):
            return self._step(policy, state, Succeeded(state.attempt))
        return records.aborted(state, self._now(), reason, self._kept)

    async def _launch(
        self, policy: Policy, key: str, state: State, poll: float, paused_until: float | None
    ) -> State | Reconciled:
        now, standing, n, plan = self._now(), state.decision, state.attempt, plan_of(policy)
        if standing.retry_at is not None and standing.delay is not None:
            if standing.retry_at > now:
                self._gates.release(key)  # the last attempt is gone, and a backoff holds nothing
            # A deadline interrupts no attempt, not even one whose launch a crash kept from being recorded.
            missed = plan.missed(standing.kind, state.since, max(now, standing.retry_at))
            if missed and await self._launcher.observe(key, n) is None:
                return self._noted(policy, state, give_up(state, *missed))
            if _stepped_back(key, standing.retry_at - standing.delay, now):
                return attrs.evolve(state, decision=attrs.evolve(standing, retry_at=now + standing.delay))
            if standing.retry_at > now:
                if self._place and claims.holder(state) and not claims.is_current(state):
                    return claims.released(state)
                return Reconciled(standing, min(standing.retry_at - now, standing.delay or 1e-3), "waiting")
        left = plan.cutoff(standing.kind, state.since) - now
        if paused_until is not None and now < paused_until and not await self._has_begun(key, state):
            self._gates.release(key)
            held = Reconciled(standing, min(poll, paused_until - now, left if left > 0 else inf), "held", "pause")
            return self._once_noted(state, held, by=records.held_by(state))  # a pause is noted once, in the store
        if self._place and not claims.is_current(state):
            return claims.claimed(state, self._place, now)
        group, cost, last_gate = self._group_of(key), self._cost_of(key), self._gates.held_by(key)
        if wait := await self._gates.admit_async(key, standing.attempts + 1, group=group, cost=cost, policy=policy):
            gate = self._gates.held_by(key)
            # Replicas whose gates differ must not overwrite each other's notes for ever.
            noted = records.held_by(state) or gate if gate == last_gate else gate
            return self._once_noted(
                state, Reconciled(standing, left if 0 < left < wait else wait, "held", gate), by=noted
            )
        limit = asyncio.timeout(policy.attempt_timeout)
        try:
            async with limit:
                await self._launcher.launch(key, n)
        except Exception as error:
            raised = next_timeout(policy, progressed=True).error() if limit.expired() else error
            # No number: the launch may have happened, so the retry is this same attempt again.
            failed = self._step(policy, state, Failed(self._placed(read(raised))))
            if failed.decision.action != "done":
                return failed
        return self._step(policy, state, Started(n))

    async def _has_begun(self, key: str, state: State) -> bool:
        """Whether a crash kept a launch from being recorded. Such an attempt must be watched, even in a pause."""
        if self._place and not claims.is_current(state):
            return False
        return await self._launcher.observe(key, state.attempt) is not None

    def _once_noted(
        self, state: State, result: Reconciled, *, by: str | None = None, stopping: bool = False
    ) -> State | Reconciled:
        """`result`, once the record says what the key waits for."""
        noted = records.with_hold(state, self._now(), by=by, stopping=stopping)
        return result if noted is state else noted

    def _judge(
        self, policy: Policy, key: str, state: State, seen: Observation | None, poll: float
    ) -> State | Reconciled:
        n = state.attempt
        if seen is None:
            return self._step(policy, state, Failed(self._placed(_GONE), n))
        if seen.phase == "succeeded":
            if not judges_clean_exit(policy.classify):
                return self._step(policy, state, Succeeded(n))
            seen = attrs.evolve(seen, phase="failed", failure=_CLEAN_EXIT)
        if seen.phase == "failed":
            assert seen.failure is not None
            failure = self._placed(seen.failure, seen.place)
            if seen.started_at is not None or state.progress:
                self._gates.progress(key)
            if seen.started_at is not None and seen.finished_at is not None:
                failure = attrs.evolve(failure, ran_for=max(0.0, seen.finished_at - seen.started_at))
            return self._step(policy, state, Failed(failure, n))

        self._gates.adopt(key, group=self._group_of(key), policy=policy)  # an earlier controller may have launched it
        if seen.phase == "running" or state.progress:
            self._gates.progress(key)
            if state.progress is None:
                return self._step(policy, state, Progress(n))
        now, timeout = self._now(), self._timeout(policy, state)
        age = 0.0 if state.started_at is None else now - state.started_at
        if timeout.seconds < inf and _stepped_back(key, now - age, now):
            return attrs.evolve(state, started_at=now)
        if age >= timeout.seconds:
            return self._step(policy, state, Failed(self._placed(timeout.failure(), seen.place), n))
        wait = min(poll, max(timeout.seconds - age, 1e-3))
        return Reconciled(state.decision, wait, "running" if state.progress else "pending", obstacle=seen.obstacle)

    def _timeout(self, policy: Policy, state: State) -> Timeout:
        return next_timeout(policy, progressed=state.progress is not None, default_patience=self._patience)

    def _placed(self, failure: Failure, place: str = "") -> Failure:
        place = failure.place or place or self._machine
        return failure if place == failure.place else attrs.evolve(failure, place=place)

    async def _stopping(self, key: str, decision: Decision) -> Reconciled:
        ask = optional_method(self._launcher, "obstacle")
        return Reconciled(decision, self._poll, "stopping", obstacle=await ask(key) if ask else None)

    async def _wind_up(self, key: str, stored: Stored, state: State) -> Reconciled | None:
        """Clean up after a key that has ended, and give up this place's claim on it. None after a conflict."""
        if claims.is_elsewhere(state, self._place):
            self._gates.release(key)
            return Reconciled(state.decision, None)
        result = await self._clean_up(key, state.decision, through=state.attempt)
        is_gone = result.requeue_after is None
        after = records.with_hold(
            claims.released(state) if is_gone and self._place else state, self._now(), stopping=not is_gone
        )
        return (
            result if after is state or await self._store.save(key, after.to_json(), version=stored.version) else None
        )

    async def _clean_up(self, key: str, decision: Decision, through: int | None) -> Reconciled:
        if not await self._launcher.discard(key, through=through):
            return await self._stopping(key, decision)
        self._gates.release(key)
        return Reconciled(decision, None)

    async def _adopt_live_attempts(self, keys: Iterable[str]) -> None:
        """Give attempts that an earlier controller launched their slots, before any new one can take them."""
        for key in keys if self._policy_for or counts_running(self._source.current) else ():
            # Reconciling the key will meet any error again, and report it.
            with contextlib.suppress(Exception), only_our_own_cancels():
                if (stored := await self._store.load(key)) and (state := stored.state).started > state.counted:
                    if claims.is_elsewhere(state, self._place):
                        continue
                    self._gates.adopt(key, group=self._group_of(key), policy=await self._policy(key))

    def _step(self, policy: Policy, state: State, event: Event) -> State:
        return self._noted(policy, state, policy.step(state, event, self._now(), self._rng)[0])

    def _noted(self, policy: Policy, before: State, after: State) -> State:
        return records.with_history(before, after, self._now(), policy, kept=self._kept)

    async def _save(self, policy: Policy, key: str, stored: Stored, before: State, after: State) -> bool:
        if not await self._store.save(key, after.to_json(), version=stored.version):
            return False
        # Only the replica whose write won reports it, so each decision is reported at most once.
        decision = after.decision
        counted = decision.attempts > before.decision.attempts
        if counted or decision.final:
            self._gates.release(key, decision if counted or decision.action is DONE else None, stopping=True)
        if decision.action is GIVE_UP:
            telemetry.gave_up(policy.name, decision, key)
        elif counted:
            telemetry.retried(policy.name, decision, key)
            clocks.current.note_wait(decision.delay or 0.0)
        return True


def _wake(runs: list[ReconcileLoop], key: Any) -> None:
    for loop in list(runs):
        loop.wake(key)


def _need_asyncio() -> None:
    loops.need_asyncio("a Reconciler", "run it in a thread with asyncio.run, or use a Tracker and a Gatekeeper")


def _require_methods(role: str, port: object, *names: str) -> None:
    for name in names:
        if not callable(getattr(port, name, None)):
            raise TypeError(f"the {role} has no {name} method: it is a {type(port).__name__}")


def _optional_value(port: object, name: str, kind: Any, default: Any) -> Any:
    return value if isinstance(value := getattr(port, name, None), kind) else default


def _stepped_back(key: str, recorded_at: float, now: float) -> bool:
    """Whether the record comes from the future. Its wait then starts again, so that it is never longer than decided."""
    if recorded_at <= now + 1e-3:
        return False
    telemetry.logger.warning("the clock is %s behind the record of %r", values.spell(recorded_at - now), key)
    return True


def _require_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")


def _history_length(value: int) -> int:
    if (length := values.count(value)) > _LONGEST_HISTORY:
        raise ValueError(f"{length} is more than the {_LONGEST_HISTORY} entries that a record can hold")
    return length
