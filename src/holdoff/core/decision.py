"""What a policy decided, as data."""

import enum
from collections.abc import Callable

import attrs

from holdoff.core.failure import Failure, brief
from holdoff.core.values import spell


class Action(enum.StrEnum):
    RETRY = "retry"
    GIVE_UP = "give_up"
    DONE = "done"
    NONE = "none"


RETRY, GIVE_UP, DONE = Action.RETRY, Action.GIVE_UP, Action.DONE

# By the name of a rule that gives up to protect the user: what would allow the retry.
_REMEDIES = {
    "after_items": 'give the stream position=, identity= or after_items="reconnect"',
    "body_consumed": "pass a list or bytes, or open the file or iterator inside the function; or give retry()"
    ' rewind="writes" for a file that only it writes, or rewind=False if it goes on from where it stopped',
    "client_retries": "turn the client's own retries off, as with max_retries=0, or use holdoff.adapters.botocore",
    "budget": "set budget=False, though retries can then keep an overloaded server down",
    "committed": 'set resend="any" in the policy, though nothing can retry a stream that has delivered a message',
    "not_idempotent": 'set resend="any" in the policy, or send an Idempotency-Key header (an SDK\'s does not count)',
    "server": "give a policy with a larger max_hint=",
}


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class Decision:
    """What a policy says should happen next."""

    action: Action = Action.NONE  #: `retry`, `give_up`, `done` or `none`. It compares equal to that text.
    failure: Failure | None = None  #: The last failure, with its causes, masked and cut as a record keeps it.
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
        return _sentence(self, str)


NOTHING = Decision()


def without_text(decision: Decision) -> str:
    """As `str(decision)`, but with no error's text: for when someone else will see the error, or it is retried."""
    return _sentence(decision, brief)


def _sentence(decision: Decision, show_failure: Callable[[Failure], str]) -> str:
    because = f": {show_failure(decision.failure)}" if decision.failure else ""
    if decision.action is RETRY:
        return f"retry in {spell(decision.delay or 0)} after failure {decision.attempts} ({decision.kind}){because}"
    if decision.action is GIVE_UP:
        return give_up_sentence(decision.rule, decision.attempts, decision.count, decision.limit, because)
    return "done" if decision.action is DONE else "nothing to do"


def give_up_sentence(rule: str | None, attempts: int, count: float | None, limit: float | None, because: str) -> str:
    tally, remedy = "", _REMEDIES.get(rule or "")
    if count is not None and limit is not None:
        show = spell if isinstance(limit, float) and isinstance(count, float) else str
        tally = f" (reached {show(count)}, limit {show(limit)})"
    elif rule == "server":
        remedy = None  # it said not to retry at all, which no keyword overrules
    failures = f"{attempts} failed attempt{'' if attempts == 1 else 's'}"
    advice = f"; to allow a retry, {remedy}" if remedy else ""
    return f"gave up by rule {rule}{tally} after {failures}{because}{advice}"
