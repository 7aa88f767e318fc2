"""A give-up, carried on the caller's own exception. Stored pickles name this module."""

import attrs

from holdoff.core.failure import Failure

ATTRIBUTE = "_holdoff_gave_up"


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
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
    return vars(error).get(ATTRIBUTE) if isinstance(error, BaseException) else None
