"""A give-up, carried on the caller's own exception."""

import attrs

from holdoff.core.decision import Decision
from holdoff.core.failure import Failure

_ATTRIBUTE = "_holdoff_gave_up"


@attrs.frozen
class GiveUp:
    """Why a policy gave up on an error. It pickles."""

    policy: str
    rule: str
    attempts: int
    failure: Failure | None
    count: float | None = None
    limit: float | None = None


def why(error: object) -> GiveUp | None:
    """The give-up that ended with this error, or None if no policy gave up on it."""
    return vars(error).get(_ATTRIBUTE) if isinstance(error, BaseException) else None


def mark(error: BaseException, policy: str, decision: Decision) -> None:
    """Put the give-up on the error, as data and as a note."""
    attributes = vars(error)  # works on frozen exceptions too
    attributes[_ATTRIBUTE] = GiveUp(
        policy, decision.rule or "", decision.attempts, decision.failure, decision.count, decision.limit
    )
    # One exception object can be raised by many calls. It keeps the latest note from each policy.
    prefix = f"holdoff: policy {policy} "
    others = [note for note in attributes.get("__notes__", ()) if not str(note).startswith(prefix)]
    attributes["__notes__"] = [*others, f"{prefix}{decision}"]
