"""A working copy of a `State`, on which the step counts a failure."""

from holdoff.core.decision import DONE, GIVE_UP, RETRY, Decision
from holdoff.core.failure import Failure, for_storage
from holdoff.core.rule import Turn
from holdoff.core.state import Memory, State


class MutableState(Turn):
    """One key's counts, changed in place. It is also the `Turn` that the rules see.

    The pure step makes one for each failure and freezes it again. Work in this process keeps one from failure to
    failure, since building the frozen objects would cost more than the rest of a retry.
    """

    __slots__ = ("attempts", "delay", "memory", "progress", "since", "whole_failure")

    def __init__(self, since: float | None = None) -> None:
        self.since = since
        self.attempts, self.delay = 0, 0.0
        self.kind = ""  # until the first failure
        self.progress: tuple[int | None, float] | None = None
        self.memory: dict[str, Memory] = {}
        self.tallies = {}
        self.whole_failure: Failure | None = None  # as it was read

    @classmethod
    def thaw(cls, state: State) -> "MutableState":
        thawed, last = cls(state.since), state.decision
        thawed.progress, thawed.tallies, thawed.memory = state.progress, {**state.tallies}, {**state.memory}
        thawed.attempts, thawed.delay = last.attempts, last.delay or 0.0
        return thawed

    def copy(self) -> "MutableState":
        """The counts, on which to try what further failures would do."""
        twin = MutableState(self.since)
        twin.tallies, twin.memory = {**self.tallies}, {**self.memory}
        twin.attempts, twin.delay = self.attempts, self.delay
        return twin

    def freeze(self, before: State, attempt: int | None) -> State:
        """The state after the attempt's failure. It takes over the tables, so this copy must not be used again."""
        counted, launch = attempt or before.counted, (before.started, before.started_at)
        counts = self.tallies, self.memory
        return State(counted, *launch, self.since, self.progress, *counts, self.retry(), before.history)

    @property
    def failure(self) -> Failure | None:  # type: ignore[override]
        """The last failure, masked and cut as it is stored. That work waits until someone asks."""
        return self.whole_failure and for_storage(self.whole_failure)

    def retry(self) -> Decision:
        """The retry that follows the failure last counted."""
        return Decision(RETRY, self.failure, self.kind, self.attempts, self.delay, self.now + self.delay)

    def give_up(self, rule: str | None, count: float | None = None, limit: float | None = None) -> Decision:
        """Giving up in a rule's name, on the failure last counted."""
        return Decision(GIVE_UP, self.failure, self.kind or None, self.attempts, None, None, rule, count, limit)

    def done(self) -> Decision:
        """The end of the work, by a failure that is classed as a success."""
        return Decision(DONE, self.failure, "success", self.attempts - 1)
