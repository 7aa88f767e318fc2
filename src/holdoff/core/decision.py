"""What a policy decided, as data."""

import enum

import attrs

from holdoff.core.failure import Failure
from holdoff.core.values import spell


class Action(enum.StrEnum):
    RETRY = "retry"
    GIVE_UP = "give_up"
    DONE = "done"
    NONE = "none"


RETRY, GIVE_UP, DONE = Action.RETRY, Action.GIVE_UP, Action.DONE


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class Decision:
    """What a policy says should happen next."""

    action: Action = Action.NONE  #: `retry`, `give_up`, `done` or `none`. It compares equal to that text.
    failure: Failure | None = None  #: The last failure, with its causes.
    kind: str | None = None  #: The kind that the policy gave that failure.
    attempts: int = 0  #: How many attempts have failed.
    delay: float | None = None  #: On a retry, the seconds to wait.
    retry_at: float | None = None  #: On a retry, the time at which it is due.
    rule: str | None = None  #: On a give-up, the name of the rule that gave up.
    count: float | None = None  #: What that rule had counted: failures, or seconds.
    limit: float | None = None  #: The most that the rule allows.

    @property
    def final(self) -> bool:
        """Whether the work has ended for good."""
        return self.action is GIVE_UP or self.action is DONE

    def __str__(self) -> str:
        because = f": {self.failure}" if self.failure else ""
        if self.action is RETRY:
            return f"retry in {spell(self.delay or 0)} after failure {self.attempts} ({self.kind}){because}"
        if self.action is not GIVE_UP:
            return "done" if self.action is DONE else "nothing to do"
        tally = ""
        if self.count is not None and self.limit is not None:
            show = spell if isinstance(self.limit, float) and isinstance(self.count, float) else str
            tally = f" (reached {show(self.count)}, limit {show(self.limit)})"
        failures = f"{self.attempts} failed attempt{'' if self.attempts == 1 else 's'}"
        return f"gave up by rule {self.rule}{tally} after {failures}{because}"


NOTHING = Decision()
