"""The phases of a key, by the names that `holdoff status`, the metrics and kubectl all use."""

from holdoff.core.decision import DONE, GIVE_UP
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records

PHASES = ("new", "waiting", "held", "pending", "running", "stopping", "gave_up", "aborted", "done", "damaged")


def phase_of(state: State | StateError) -> str:
    """The phase that the record alone shows. A pause is not in the record."""
    if isinstance(state, StateError):
        return "damaged"
    decision = state.decision
    if decision.action is DONE:
        return "done"
    if decision.action is GIVE_UP:
        return "aborted" if decision.rule == "aborted" else "gave_up"
    if records.is_stopping(state) or records.abort_request(state) is not None:
        return "stopping"
    if state.started > state.counted:
        return "running" if state.progress else "pending"
    if records.held_by(state):
        return "held"
    return "waiting" if decision.attempts else "new"


def holder_in_words(held_by: str | None) -> str:
    return {"pause": "a pause", "wanted": "the controller's `wanted`"}.get(held_by or "", f"the gate {held_by}")
