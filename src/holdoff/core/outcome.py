"""A give-up, carried on the caller's own exception. Stored pickles name this module."""

import attrs

from holdoff.core.failure import Failure

ATTRIBUTE = "_holdoff_gave_up"


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class GiveUp:
    """Why a policy gave up on an error. It pickles."""

    policy: str  #: The policy's name.
    rule: str  #: The name of the rule that gave up.
    attempts: int  #: How many attempts failed.
    failure: Failure | None  #: The last failure, with its causes.
    count: float | None = None  #: What the rule had counted: failures, or seconds.
    limit: float | None = None  #: The most that the rule allows.


def why(error: object) -> GiveUp | None:
    """The give-up that ended with this error, or None if no policy gave up on it."""
    return own_give_up(error) if isinstance(error, BaseException) else None


def own_give_up(error: BaseException) -> GiveUp | None:
    """The give-up that is on this very exception, whatever its causes carry."""
    return vars(error).get(ATTRIBUTE)
