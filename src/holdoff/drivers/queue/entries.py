"""A queue's keys. Each has one entry, which is ready, waiting or with a worker, and leaves through `end`, once."""

import asyncio
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from holdoff.core.mutable_state import MutableState
from holdoff.engine.execution import Execution
from holdoff.engine.scheduler import Item, Scheduler

GiveUpHook = Callable[[Any, BaseException], object]


class Holder(Protocol):
    """The worker that has an entry."""

    committed: bool  # it has handed the item to the handler, or is ending it, so a newer item cannot take its place

    def cancel(self) -> None: ...


class Entry(Item):
    """What a queue keeps for one key. A million of these may be waiting, so each is kept small."""

    __slots__ = (
        "again", "context", "cost", "due", "error", "execution", "group", "history", "hooks", "item", "key",
        "submitters", "worker",
    )  # fmt: skip

    def __init__(self, key: Hashable, item: Any, group: Hashable, cost: float, context: Any, due: float) -> None:
        self.key, self.item, self.group = key, item, group
        self.cost, self.context = cost, context
        self.due = due  # of the first attempt, until a worker takes it; 0 is at once
        self.wait_id = self.lane = None
        self.submitters: list[asyncio.Future[Any]] | None = None
        self.hooks: tuple[GiveUpHook, ...] | None = None  # None unless `add` wants it, submitters or not
        self.worker: Holder | None = None
        self.execution: Execution | None = None  # only with a worker, or in a gate's own line
        self.again: Entry | None = None  # the same key, added while this one runs
        self.history: tuple[Any, ...] | None = None  # its state, packed; None until it has failed
        self.error: Exception | None = None  # the last, if a deadline may yet give up on it

    @property
    def is_retry(self) -> bool:
        return self.history is not None

    @property
    def may_wait_unasked(self) -> bool:
        return self.history is None and not self.due

    def absorb(self, later: "Entry") -> None:
        """Collapse a duplicate into this entry. The latest item runs, and both share its outcome."""
        self.key, self.item, self.context = later.key, later.item, later.context  # an item that is its key stays so
        if self.execution is None:
            self.group, self.cost = later.group, later.cost
        if later.submitters:
            self.submitters = self.submitters or []
            self.submitters += later.submitters
        if later.hooks is not None:
            known = self.hooks or ()
            self.hooks = known + tuple(hook for hook in later.hooks if hook not in known)

    def pack(self, state: MutableState) -> None:
        """Keep what the next step needs, in place of the execution."""
        counts = state.attempts, state.kind, tuple(state.tallies.items()), tuple(state.memory.items())
        self.history, self.execution = (state.since, state.delay, _shared(counts)), None

    def unpack(self) -> MutableState:
        state = MutableState()
        if self.history is not None:
            state.since, state.delay, (state.attempts, state.kind, tallies, memory) = self.history
            state.tallies, state.memory = dict(tallies), dict(memory)
        return state

    def deliver(self, result: Any, error: BaseException | None) -> None:
        if isinstance(error, StopIteration):  # a future refuses to carry one
            stop, error = error, RuntimeError("the handler raised StopIteration")
            error.__cause__ = stop
        for outcome in self.submitters or ():
            if outcome.done():
                continue
            if error is None:
                outcome.set_result(result)
            elif isinstance(error, asyncio.CancelledError):
                outcome.cancel()
            else:
                outcome.set_exception(error)


@functools.lru_cache(maxsize=1024)
def _shared(counts: tuple[Any, ...]) -> tuple[Any, ...]:
    """One tuple for equal counts. In an outage most items have the same."""
    return counts


class Entries(dict[Hashable, Entry]):
    """The entries by key, up to `max_size` of them. `changed` is set whenever the queue may have fallen quiet."""

    __slots__ = ("_changed", "_closed", "max_size", "scheduler", "want_room")

    def __init__(self, scheduler: Scheduler[Entry], max_size: int, changed: asyncio.Event) -> None:
        self.scheduler, self.max_size, self._changed = scheduler, max_size, changed
        self.want_room: OrderedDict[asyncio.Event, None] = OrderedDict()
        self._closed = False

    def put(self, entry: Entry) -> None:
        known = self.setdefault(entry.key, entry)
        if known is entry:
            return self.scheduler.put_at(entry, entry.due) if entry.due else self.scheduler.put(entry)
        if known.worker is None or not known.worker.committed:
            known.absorb(entry)
            # An `after` can be brought forward. A backoff, or a wait for a gate, cannot.
            if entry.due < known.due and known.wait_id is not None:
                known.due = entry.due
                self._schedule(known)
        elif known.again is None:
            known.again = entry
        else:
            known.again.absorb(entry)
            known.again.due = min(known.again.due, entry.due)
        return None

    def retry(self, entry: Entry, state: MutableState) -> None:
        if entry.again is not None:  # the retry serves as that run
            entry.absorb(entry.again)
        entry.again = entry.worker = None
        entry.pack(state)
        self.scheduler.put_at(entry, state.now + state.delay)

    def end(self, entry: Entry, result: Any, error: BaseException | None) -> None:
        if entry.execution is not None:
            entry.execution.cancel()
        if entry.submitters:
            entry.deliver(result, error)
        entry.worker = entry.item = entry.error = entry.execution = None
        if entry.again is not None:
            self[entry.key] = entry.again
            return self._schedule(entry.again)
        del self[entry.key]
        if self.want_room:
            self._offer_room()
        if not self:
            self.clear()  # an emptied dict keeps its largest table until it is cleared
            self.scheduler.clear()
            self._changed.set()
        return None

    def cancel(self, entry: Entry) -> None:
        if entry.worker is not None:
            entry.worker.cancel()  # it ends the entry once the handler has unwound
        else:
            self.scheduler.remove(entry)
            self.end(entry, None, asyncio.CancelledError())

    def cancel_key(self, key: Hashable) -> bool:
        if (entry := self.get(key)) is None:
            return False
        if entry.again is not None:
            entry.again.deliver(None, asyncio.CancelledError())
            entry.again = None
        self.cancel(entry)
        return True

    def withdraw(self, key: Hashable, outcome: "asyncio.Future[Any]") -> None:
        """A submitter has stopped waiting. Its item is cancelled, unless someone else wants it."""
        current = self.get(key)
        for entry in (current, current.again) if current else ():
            if entry is not None and entry.submitters and outcome in entry.submitters:
                entry.submitters.remove(outcome)
                if entry.submitters or entry.hooks is not None:
                    return
                if entry is current:
                    self.cancel(entry)
                elif current is not None:
                    current.again = None

    def close(self) -> None:
        self._closed = True
        for key in list(self):
            self.cancel_key(key)
        self._offer_room()

    def has_room(self, key: Hashable) -> bool:
        return len(self) < self.max_size or key in self

    async def wait_for_room(self, key: Hashable) -> None:
        """Wait in turn, so that an older item never replaces a newer one with the same key."""
        woken = asyncio.Event()
        self.want_room[woken] = None
        try:
            while not (self._closed or (next(iter(self.want_room)) is woken and self.has_room(key))):
                woken.clear()
                await woken.wait()
        finally:
            del self.want_room[woken]
            self._offer_room()
            self._changed.set()
        if self._closed:
            raise asyncio.CancelledError

    def _offer_room(self) -> None:
        if self.want_room:
            next(iter(self.want_room)).set()

    def _schedule(self, entry: Entry) -> None:
        self.scheduler.put_at(entry, entry.due) if entry.due else self.scheduler.put(entry)
