"""What a `RetryQueue` keeps for one key. A million of these may be waiting, so each is kept small."""

import asyncio
import functools
from collections.abc import Callable, Hashable
from typing import Any

from holdoff.core.decision import RETRY, Decision
from holdoff.core.state import State
from holdoff.drivers.passage import Passage
from holdoff.drivers.run import FRESH

GiveUpHook = Callable[[Any, BaseException], object]


class Entry:
    __slots__ = (
        "again", "context", "due", "error", "group", "history", "hooks", "item", "key", "passage", "submitters",
        "wait", "worker",
    )  # fmt: skip

    def __init__(self, key: Hashable, item: Any, group: Hashable, context: Any, due: float) -> None:
        self.key, self.item, self.group, self.context = key, item, group, context
        self.due = due  # of the first attempt; 0 is at once
        self.submitters: list[asyncio.Future[Any]] | None = None
        self.hooks: tuple[GiveUpHook, ...] | None = None  # None unless `add` wants it, submitters or not
        self.wait: int | None = None  # set while it waits for a time or a gate
        self.worker: Any = None  # set from when a worker takes it until the attempt is over
        self.passage: Passage | None = None
        self.again: Entry | None = None  # the same key, added while this one runs
        self.history: tuple[Any, ...] | None = None  # its State, packed; None until it has failed
        self.error: Exception | None = None  # the last, if a deadline may yet give up on it

    def absorb(self, later: "Entry") -> None:
        """Duplicates collapse into the latest item, and share its outcome."""
        self.key, self.item, self.context = later.key, later.item, later.context  # an item that is its key stays so
        if self.passage is None:
            self.group = later.group
        if later.submitters:
            self.submitters = self.submitters or []
            self.submitters += later.submitters
        if later.hooks is not None:
            known = self.hooks or ()
            self.hooks = known + tuple(hook for hook in later.hooks if hook not in known)

    def remember(self, state: State) -> None:
        """Keep what the next step needs. No attempt is ever repeated here, so that leaves out the failure."""
        last, counts = state.decision, (tuple(state.tallies.items()), tuple(state.memory.items()))
        self.history = state.since, last.delay, _shared((last.attempts, last.kind, *counts))

    def recall(self) -> State:
        if self.history is None:
            return FRESH
        since, delay, (attempts, kind, tallies, memory) = self.history
        last = Decision(RETRY, None, kind, attempts, delay)
        return State(attempts, since=since, tallies=dict(tallies), memory=dict(memory), decision=last)


@functools.lru_cache(maxsize=1024)
def _shared(counts: tuple[Any, ...]) -> tuple[Any, ...]:
    """In an outage most items have the same counts, and can hold the same tuple."""
    return counts
