"""A give-up, carried on the caller's own exception."""

import itertools

import attrs

from holdoff.core.decision import Decision
from holdoff.core.failure import Failure

_ATTRIBUTE, _STAMP = "_holdoff_gave_up", "_holdoff_stamp"
_serials = itertools.count(1)
marks = 0  # the serial of the latest mark


class _Stamp:
    def __init__(self, serial: int, by: int) -> None:
        self.serial, self.by = serial, by

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # it means nothing in another process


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


def inner_give_up(error: BaseException, since: int, asker: object) -> GiveUp | None:
    """The error's give-up, if it is the work of a policy inside the asker's attempt.

    One exception object can reach many callers, as a batch's or a mock's does. So a mark made before the attempt
    began, when `marks` was `since`, or made by the asker itself for another key, does not count.
    """
    stamp = vars(error).get(_STAMP)
    return None if stamp and (stamp.serial <= since or stamp.by == id(asker)) else why(error)


def mark(error: BaseException, policy: str, decision: Decision, by: object = None) -> None:
    """Put the give-up on the error, as data and as a note."""
    global marks
    marks = serial = next(_serials)
    attributes = vars(error)  # works on frozen exceptions too
    attributes[_STAMP] = _Stamp(serial, 0 if by is None else id(by))
    attributes[_ATTRIBUTE] = GiveUp(
        policy, decision.rule or "", decision.attempts, decision.failure, decision.count, decision.limit
    )
    # One exception object can be raised by many calls. It keeps the latest note from each policy.
    prefix = f"holdoff: policy {policy} "
    others = [note for note in attributes.get("__notes__", ()) if not str(note).startswith(prefix)]
    attributes["__notes__"] = [*others, f"{prefix}{decision}"]
