"""How a stored key stands, from its record alone."""

from typing import Any

from holdoff.analysis.past import entries_of
from holdoff.core import failure
from holdoff.core.masking import masked
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records
from holdoff.drivers.reconciler.phases import PHASES as PHASES
from holdoff.drivers.reconciler.phases import phase_of as phase_of


def is_failing(state: State | StateError, now: float) -> bool:
    """Whether the key is failing, has given up or is damaged, and so may need a person."""
    if isinstance(state, StateError):
        return True
    return phase_of(state) == "gave_up" or records.failing_since(state, now) is not None


def ended_at(state: State) -> float | None:
    entries = entries_of(state)
    return entries[-1].at if entries and state.decision.final else None


def abort_reason(state: State) -> str | None:
    entries = entries_of(state)
    return entries[-1].reason if entries and state.decision.rule == "aborted" else None


def to_dict(key: str, state: State | StateError, now: float, stuck: str | None = None) -> dict[str, Any]:
    """What `holdoff status --json` prints for a key. What is not known, or does not apply, is left out."""
    phase = phase_of(state)
    if isinstance(state, StateError):
        return {"key": key, "phase": phase, "error": str(state)}
    decision, history, since = state.decision, state.history, records.failing_since(state, now)
    fields = {
        "key": key,
        "phase": phase,
        "attempt": state.attempt,
        "failures": decision.attempts,
        "failing_since": since,
        "failing_for": None if since is None else max(0.0, now - since),
        "kind": decision.kind,
        "failure": decision.failure and failure.to_dict(decision.failure, masked),
        "retry_at": decision.retry_at if phase == "waiting" else None,
        "stuck": stuck,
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
