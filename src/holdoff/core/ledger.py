"""A working copy of a `State`, on which the step counts a failure."""

from holdoff.core.decision import RETRY, Decision
from holdoff.core.rule import Turn
from holdoff.core.state import State


class Ledger(Turn):
    """It is also the `Turn` that the rules see.

    The pure step makes one for each failure and freezes it again. A call keeps one from failure to failure,
    since building the frozen objects would cost more than the rest of a retry.
    """

    __slots__ = ("_opened", "attempts", "counted", "delay", "memory", "progress", "since")

    def __init__(self, state: State) -> None:
        self._opened = state
        self.counted, self.since, self.progress = state.counted, state.since, state.progress
        self.tallies, self.memory = {**state.tallies}, {**state.memory}
        self.attempts, self.delay = state.decision.attempts, state.decision.delay or 0.0

    def decision(self) -> Decision:
        """The retry that follows the failure last counted."""
        return Decision(RETRY, self.failure, self.kind, self.attempts, self.delay, self.now + self.delay)

    def freeze(self) -> State:
        """The state takes over the ledger's tables, so the ledger must not be used again."""
        launch = self._opened.started, self._opened.started_at
        return State(self.counted, *launch, self.since, self.progress, self.tallies, self.memory, self.decision())
