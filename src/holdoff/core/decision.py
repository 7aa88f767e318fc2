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
    """Retry at a time, give up, done, or nothing to do. `action` compares equal to its name."""

    action: Action = Action.NONE
    failure: Failure | None = None  # the last one, with its causes
    kind: str | None = None  # what the policy called that failure
    attempts: int = 0  # how many have failed
    delay: float | None = None  # on a retry
    retry_at: float | None = None
    rule: str | None = None  # on a give-up
    count: float | None = None  # what the rule had counted: failures, or seconds
    limit: float | None = None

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
