"""How a stored key stands, from what its store holds."""

from math import inf
from typing import Any, NamedTuple

from holdoff.analysis.past import entries_of
from holdoff.core import failure
from holdoff.core.masking import masked
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records
from holdoff.drivers.reconciler.phases import phase_of


class Stuck(NamedTuple):
    """Why a Kubernetes operator says that a key cannot go ahead."""

    reason: str
    detail: str = ""
    place: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Listed(NamedTuple):
    key: str
    record: State | StateError
    version: str = ""
    stuck: Stuck | None = None


class Standing(NamedTuple):
    phase: str
    held_by: str | None = None


def standing_of(listed: Listed, now: float, paused_until: float | None) -> Standing:
    phase, state = phase_of(listed.record), listed.record
    if phase not in ("new", "waiting", "held") or isinstance(state, StateError):
        return Standing(phase)
    if listed.stuck and listed.stuck.reason == "Stopping":
        return Standing("stopping")
    if paused_until is not None and (state.decision.retry_at or now) <= now < paused_until:
        return Standing("held", "pause")
    return Standing(phase, records.held_by(state))


def is_failing(listed: Listed, now: float) -> bool:
    """Whether the key is failing, is stuck, has given up or is damaged, and so may need a person."""
    if isinstance(state := listed.record, StateError) or listed.stuck:
        return True
    return phase_of(state) == "gave_up" or records.failing_since(state, now) is not None


def is_cleaned_up(state: State) -> bool:
    """Whether the key has ended, and no attempt is known to be left."""
    return state.decision.final and not (state.history and (state.history.is_stopping or state.history.claimed_by))


def ended_at(state: State) -> float | None:
    entries = entries_of(state)
    return entries[-1].at if entries and state.decision.final else None


def abort_reason(state: State) -> str | None:
    entries = entries_of(state)
    return entries[-1].reason if entries and state.decision.rule == "aborted" else records.abort_request(state) or None


def to_dict(listed: Listed, now: float, paused_until: float | None) -> dict[str, Any]:
    """What `holdoff status --json` prints for a key. What is not known, or does not apply, is left out."""
    (key, state, _, stuck), (phase, held_by) = listed, standing_of(listed, now, paused_until)
    if isinstance(state, StateError):
        return {"key": key, "phase": phase, "error": str(state)}
    decision, history, since = state.decision, state.history, records.failing_since(state, now)
    fields = {
        "key": key,
        "phase": phase,
        "held_by": held_by,
        "paused_until": paused_until if held_by == "pause" and paused_until != inf else None,
        "attempt": state.attempt,
        "failures": decision.attempts,
        "failing_since": since,
        "failing_for": None if since is None else max(0.0, now - since),
        "kind": decision.kind,
        "failure": decision.failure and failure.to_dict(decision.failure, masked),
        "retry_at": decision.retry_at if phase in ("waiting", "held") else None,
        "stuck": stuck and str(stuck),
        "stuck_on": (stuck and stuck.place) or None,
        "rule": decision.rule,
        "reason": abort_reason(state),
        "ended_at": ended_at(state),
    }
    if history is not None:
        fields |= {
            "policy": history.policy,
            "retries_left": history.retries_left,
            "nearest_rule": history.nearest_rule,
            "deadline_at": history.deadline_at,
            "claimed_by": history.claimed_by,
        }
    return {name: value for name, value in fields.items() if value is not None}
