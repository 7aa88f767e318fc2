"""How near a stored record is to each of a policy's limits."""

import math

import attrs

from holdoff import clock
from holdoff.analysis import words
from holdoff.analysis.explain.sentences import is_built_in
from holdoff.core import values
from holdoff.core.policy import Policy
from holdoff.core.rule import Rule, memory_key
from holdoff.core.state import State, StateError
from holdoff.rules.limits import ConsecutiveLimit, CountLimit, Deadline, retries_used, seconds_used

_EARLIEST_UTC = 1e9  # the year 2001. Smaller times are those of a trace, or of a monotonic clock.


@attrs.frozen
class Usage:
    """How much of one limit is used: in retries, or seconds for a deadline. None for another package's rule."""

    rule: str
    used: float | None
    limit: float | None
    left: float | None
    summary: str


@attrs.frozen
class Standing:
    attempt: int
    decision: str
    summary: str
    now: float
    now_is: str  # in words
    tallies: dict[str, int]
    limits: tuple[Usage, ...]


def standing_of(state: State, policy: Policy, now: float | None) -> Standing:
    if not isinstance(state, State):
        raise TypeError(f"state: {values.shown(state)} is not a State; State.from_json reads a record")
    decision, last = state.decision, _last_event(state)
    if now is not None and not math.isfinite(now):
        raise ValueError(f"now: {now} is not a time")
    if now is not None:
        now_is = f"the time {words.number(now)}"
    elif last >= _EARLIEST_UTC and not decision.final:
        now, now_is = max(last, clock.current.utc()), "now"
    else:
        now, now_is = last, "the last time in the record"
    summary = f"The standing decision: {decision}." if decision.action != "none" else "No attempt has failed."
    if decision.final:
        summary += " It is final, whatever the policy now says."
    elif state.started > state.counted or state.progress:
        summary += f" Attempt {state.attempt} has {'made progress' if state.progress else 'started'}."
    elif decision.retry_at is not None:
        wait = min(decision.retry_at - now, decision.delay or 0.0)
        summary += f" Attempt {state.attempt} is due{f' in {values.spell(wait)}' if wait > 0 else ''}."
    limits = [_usage(rule, state, now) for rule in policy.rules if not (rule.paces and is_built_in(rule))]
    return Standing(state.attempt, decision.action.value, summary, now, now_is, dict(state.tallies), tuple(limits))


def _last_event(state: State) -> float:
    decision = state.decision
    failed_at = None if decision.retry_at is None else decision.retry_at - (decision.delay or 0.0)
    times = [state.since, state.started_at, state.progress and state.progress[1], failed_at]
    return max((at for at in times if at is not None), default=0.0)


def _usage(rule: Rule, state: State, now: float) -> Usage:
    memory = state.memory.get(memory_key(rule))
    if type(rule) is Deadline:
        elapsed = seconds_used(rule, state, now)
        left = max(0.0, rule.after - elapsed)
        rest = f"{values.spell(left)} left" if left else "so no retry may start"
        summary = f"{values.spell(elapsed)} of {words.duration(rule.after)} used, {rest}"
        return Usage(rule.name, elapsed, rule.after, left, summary)
    if not (is_built_in(rule) and isinstance(rule, CountLimit)):
        return Usage(rule.name, None, None, None, f"not part of holdoff; it remembers {memory!r}")
    try:
        used = retries_used(rule, state, now)
        spare = max(0, rule.retries - used)
    except TypeError:
        raise StateError(f"rule {rule.name} cannot use its stored state {values.shown(memory)}") from None
    summary = f"{min(used, rule.retries)} of {words.counted(rule.retries, 'retry', 'retries')} used, "
    if state.decision.rule == rule.name:
        summary += "and it gave up"
    else:
        summary += f"{spare} left" if spare or state.decision.final else "so the next failure that it sees gives up"
    if isinstance(rule, ConsecutiveLimit) and memory and not used:
        summary += f" (this attempt's progress resets a count of {memory})"
    return Usage(rule.name, used, rule.retries, spare, summary)
