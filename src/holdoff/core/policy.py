"""The step: `(state, event, now, random) -> (state, decision)`. Every decision is made in this file.

`step` drops what is final or a repeat, and notes starts and progress. `_count` classifies a failure and lets the
rules vote. Drivers own the clock, the waiting and the gates.
"""

import copy
import math
import random as random_module
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import attrs

from holdoff.core import plan, values
from holdoff.core.classify import Classify
from holdoff.core.decision import DONE, GIVE_UP, NOTHING, Decision
from holdoff.core.events import Aborted, Event, Failed, Progress, Started, Succeeded
from holdoff.core.failure import Failure, first_hint, for_storage
from holdoff.core.gate import AsyncLimiter, Gate
from holdoff.core.ledger import Ledger
from holdoff.core.rule import Exceeded, Rule
from holdoff.core.state import State, StateError

Random = random_module.Random | Callable[[], float] | None
LONG_HINTS = ("cut", "give_up")


def long_hint_name(value: str) -> str:
    return values.choice(value, LONG_HINTS)


@attrs.frozen(init=False, field_transformer=values.settings)
class Policy:
    """A `Classify`, any rules, and at most one gate of each role, in any order. Frozen, and safe to share."""

    name: str
    classify: Classify
    rules: tuple[Rule, ...]  # by name
    gates: Mapping[str, Any] = attrs.field(hash=False)  # by role
    endless: frozenset[str] = attrs.field(metadata={"doc": "Kinds that may be retried for ever. true means all."})
    attempt_timeout: float | None = attrs.field(
        converter=values.timeout, metadata={"doc": "An attempt that runs this long fails as timeout:attempt."}
    )
    progress_timeout: float | None = attrs.field(
        converter=values.timeout,
        metadata={"doc": "An attempt with no progress after this long fails as timeout:progress."},
    )
    max_hint: float | None = attrs.field(
        converter=values.optional_duration, metadata={"doc": "The longest wait that a server may ask for."}
    )
    long_hint: str = attrs.field(
        converter=long_hint_name, metadata={"doc": "What a hint above max_hint does: cut, or give_up."}
    )
    _plans: Mapping[str, plan.Plan] = attrs.field(eq=False, repr=False)  # by retried kind
    _remembering: tuple[tuple[str, Rule], ...] = attrs.field(eq=False, repr=False)  # with the default backoff
    _has_deadline: bool = attrs.field(eq=False, repr=False)

    def step(self, state: State, event: Event, now: float, random: Random = None) -> tuple[State, Decision]:
        """Apply one event. `random` is a `random.Random`, or a function that returns a number from 0 to 1."""
        if not isinstance(event, Event):
            raise TypeError(f"{values.shown(event)} is not Started, Progress, Failed, Succeeded or Aborted")
        if not math.isfinite(now):
            raise ValueError(f"now: {now} is not a time")
        if state.decision.final:
            return state, state.decision
        attempt = event.attempt
        if attempt is not None and attempt <= state.counted and not isinstance(event, Aborted):
            return state, state.decision if isinstance(event, Failed) else NOTHING
        if state.since is None:
            state = attrs.evolve(state, since=now)

        match event:
            case Started():
                if attempt is not None and attempt > state.started:
                    state = attrs.evolve(state, started=attempt, started_at=now)
                return state, NOTHING
            case Progress():
                stamped = state.progress and state.progress[0]
                if state.progress is None or (attempt and stamped and attempt > stamped):
                    state = attrs.evolve(state, progress=(attempt, now))
                return state, NOTHING
            case Failed():
                state = self._fail(state, event.failure, attempt, now, drawer(random)())
            case Succeeded():
                state = _end(state, attempt, Decision(DONE, attempts=state.decision.attempts))
            case Aborted():
                state = give_up(state, "aborted")
        return state, state.decision

    def _fail(self, state: State, failure: Failure, attempt: int | None, now: float, draw: float) -> State:
        """Count a failure that is not a repeat. The decision is in the new state."""
        ledger = Ledger(state)
        return self._count(ledger, failure, attempt, now, draw) or ledger.freeze()

    def _count(self, ledger: Ledger, failure: Failure, attempt: int | None, now: float, draw: float) -> State | None:
        """The final state if the failure ends the work. Otherwise None, and the retry is in the ledger."""
        kind = ledger.kind = self.classify.kind(failure)
        hinted = failure if failure.cause is None else first_hint(failure)
        ledger.failure = for_storage(failure)  # only now: the kind and the hint come from the whole of it
        ledger.now, ledger.draw, ledger.last_delay = now, draw, ledger.delay
        ledger.counted = attempt or ledger.counted
        ledger.attempts += 1
        if ledger.since is None:
            ledger.since = now

        # Some failures end the work whatever the rules say.
        if (planned := self._plans.get(kind)) is None:
            if kind == "success" or (kind == "success_on_retry" and ledger.attempts > 1):
                return _end(ledger.freeze(), attempt, Decision(DONE, ledger.failure, "success", ledger.attempts - 1))
            ledger.kind = "fatal"
            return give_up(ledger.freeze(), "fatal", attempt=attempt)
        if hinted.no_retry:
            return give_up(ledger.freeze(), "server", attempt=attempt)
        hint = ledger.hint = hinted.retry_after
        if hint is not None and self.max_hint is not None and hint > self.max_hint:
            if self.long_hint == "give_up":
                return give_up(ledger.freeze(), "server", hint, self.max_hint, attempt)
            hint = ledger.hint = self.max_hint

        # Progress resets rules whichever kind ended the attempt. Then the rules that see this kind vote:
        # the first give-up by name wins, or else the longest delay.
        ran_for = failure.ran_for if ledger.progress is None else _use_stamp(ledger, attempt, failure.ran_for)
        memory, tallies = ledger.memory, ledger.tallies
        tallies[kind] = tallies.get(kind, 0) + 1
        delay, exceeded, ended_by = 0.0, None, None
        try:
            if ran_for is not None:
                for key, rule in self._remembering:
                    if key in memory:
                        memory[key] = rule.after_progress(memory[key], ran_for)
            for key, rule in planned.voters:
                remembered, vote = rule.vote(memory.get(key), ledger)
                if remembered is not None or key in memory:
                    memory[key] = remembered
                if vote is None:
                    continue
                if type(vote) is float or not isinstance(vote, Exceeded):
                    delay = vote if vote > delay else delay
                elif exceeded is None:
                    exceeded, ended_by = vote, rule.name
        except TypeError as error:
            raise StateError(f"rule {rule.name} cannot use its memory {memory.get(key)!r}: {error}") from error
        if exceeded is not None:
            return give_up(ledger.freeze(), ended_by, exceeded.count, exceeded.limit, attempt)
        ledger.delay = hint * (1 + planned.hint_spread * draw) if hint is not None and hint >= delay else delay

        # Deadlines are judged last, since they need the delay.
        if planned.cutoffs and (missed := planned.missed(ledger.since, now + ledger.delay)):
            return give_up(ledger.freeze(), *missed, attempt)
        return None

    def _expire(self, state: State, start: float) -> State:
        """Give up if the standing retry, started at `start`, would miss a deadline."""
        planned = self._plans.get(state.decision.kind or "")
        missed = planned and state.since is not None and planned.missed(state.since, start)
        return give_up(state, *missed) if missed else state

    def _cutoff(self, state: State) -> float | None:
        """The time from which no retry of the last failure's kind may start."""
        planned = self._plans.get(state.decision.kind or "transient")
        if planned is None or not planned.cutoffs or state.since is None:
            return None
        return state.since + min(after for after, _ in planned.cutoffs)

    def _timeout(self, state: State, now: float) -> float | None:
        """How long an attempt that starts now should take at most."""
        if (cutoff := self._cutoff(state)) is None:
            return self.attempt_timeout
        return min(max(0.0, cutoff - now), self.attempt_timeout or math.inf)

    def __init__(
        self,
        *parts: Classify | Rule | Gate | AsyncLimiter,
        name: str = "default",
        attempt_timeout: values.Duration | None = None,
        progress_timeout: values.Duration | None = None,
        max_hint: values.Duration | None = 3600.0,
        long_hint: str = "cut",
        endless: bool | str | Iterable[str] = False,
    ) -> None:
        if not (name and isinstance(name, str) and name.isprintable()):
            raise values.SettingError("name", f"{values.shown(name)} is not printable text")
        classify, rules, gates = _sort_parts(parts)
        if isinstance(endless, bool):
            endless = classify._retried if endless else ()
        endless = values.named("endless", values.kinds)(endless)
        plan.check_rules(classify, rules, frozenset(endless))
        voting = plan.with_default_backoff(rules, classify._retried)
        self.__attrs_init__(
            name,
            classify,
            tuple(rules),
            gates,
            frozenset(endless),
            attempt_timeout,
            progress_timeout,
            max_hint,
            long_hint,
            {kind: plan.plan_for(kind, voting) for kind in classify._retried},
            tuple((rule._memory_key(), rule) for rule in voting),
            any(rule.cutoff() is not None for rule in rules),
        )

    @property
    def _is_plain(self) -> bool:
        """Whether a driver has nothing to do around an attempt: no gate, no time-out, no deadline."""
        return not (self.gates or self.attempt_timeout or self.progress_timeout or self._has_deadline)

    def _with_gates(self, gates: Mapping[str, Any]) -> "Policy":
        return self._twin(gates=gates)

    def _without_timeouts(self) -> "Policy":
        """For an adapter whose client enforces them itself."""
        return self._twin(attempt_timeout=None, progress_timeout=None)

    def _twin(self, **changes: object) -> "Policy":
        twin = copy.copy(self)
        for name, value in changes.items():
            object.__setattr__(twin, name, value)
        return twin

    @property
    def current(self) -> "Policy":
        """The policy itself. A live policy, which follows its file, has the one now in force here."""
        return self


class PolicySource(Protocol):
    """What a driver takes: a `Policy`, or a live one. The driver reads `current` for each attempt."""

    @property
    def current(self) -> Policy: ...


def give_up(
    state: State, rule: str | None, count: float | None = None, limit: float | None = None, attempt: int | None = None
) -> State:
    """Give up in a rule's name, on the last failure."""
    last = state.decision
    return _end(
        state, attempt, Decision(GIVE_UP, last.failure, last.kind, last.attempts, None, None, rule, count, limit)
    )


def _end(state: State, attempt: int | None, decision: Decision) -> State:
    counted = attempt or state.counted
    # Unless a numbered attempt ended the work, the next one may have been launched and not yet recorded.
    started = max(state.started, attempt or counted + 1)
    return State(counted, started, state.started_at, state.since, None, state.tallies, state.memory, decision)


def _use_stamp(ledger: Ledger, attempt: int | None, ran_for: float | None) -> float | None:
    """How long the failed attempt ran for. Progress belongs to its own attempt; a missing number matches any."""
    assert ledger.progress is not None
    stamped, at = ledger.progress
    if attempt is not None and stamped is not None and stamped > attempt:
        return ran_for
    ledger.progress = None
    is_its_own = attempt is None or stamped in (None, attempt)
    return max(0.0, ledger.now - at) if ran_for is None and is_its_own else ran_for


def drawer(random: Random) -> Callable[[], float]:
    if random is None:
        return random_module.random
    return random if callable(random) else random.random


def _sort_parts(parts: Iterable[object]) -> tuple[Classify, list[Rule], dict[str, Any]]:
    tables, rules, gates = [], [], dict[str, Any]()
    for part in parts:
        if isinstance(part, Classify):
            tables.append(part)
        elif isinstance(part, Rule):
            rules.append(part)
        elif isinstance(part, Gate | AsyncLimiter):
            role = part.role if isinstance(part, Gate) else "limiter"
            if gates.setdefault(role, part) is not part:
                raise ValueError(f"a policy takes one {role}, not two")
        else:
            raise TypeError(f"{values.shown(part)} is not a Classify, a rule or a gate")
    if len(tables) != 1:
        raise ValueError(f"a policy needs exactly one Classify to say what is retried, not {len(tables)}")
    return tables[0], sorted(rules, key=lambda rule: values.fold(rule.name)), gates
