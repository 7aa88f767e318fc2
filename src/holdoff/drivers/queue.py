"""`RetryQueue`: a pool of workers in which an item that waits holds no worker and no task.

Each key has one entry, which is in exactly one place: ready, waiting (`wait` is set), or with a worker
(`worker` is set). It leaves through `_end`, once.
"""

import asyncio
import contextvars
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from threading import get_ident
from typing import Any, Generic, Self, TypeVar

from opentelemetry import context as tracing

from holdoff import clock, telemetry
from holdoff.core import values
from holdoff.core.decision import Decision
from holdoff.core.policy import PolicySource
from holdoff.drivers.arguments import source_of
from holdoff.drivers.attempts import Attempt
from holdoff.drivers.entry import Entry
from holdoff.drivers.waiting import Line, Timetable, begin_wait
from holdoff.drivers.worker import Worker

T = TypeVar("T")
R = TypeVar("R")

_ENDED = -1  # as an entry's `wait`: matches no place, and tells a worker to pass it over
_after = values.named("after", values.duration)


class RetryQueue(Generic[T, R]):
    """Runs `await handler(item)` under a policy, on up to `workers` items at once. Use it in `async with`.

    An item is its own key, unless `key` computes one or `add` and `submit` are given one. One key never runs
    twice at once. `group` computes an item's group for a concurrency limit. At `max_size` keys, `submit`
    waits and `add` raises `asyncio.QueueFull`. A queue belongs to one event loop.
    """

    def __init__(
        self,
        policy: PolicySource,
        handler: Callable[[T], Awaitable[R]],
        workers: int = 20,
        *,
        key: Callable[[T], Hashable] | None = None,
        group: Callable[[T], Hashable] | None = None,
        recover: Callable[[Exception], R | Awaitable[R]] | None = None,
        on_retry: Callable[[T, Exception, Decision], object] | None = None,
        on_give_up: Callable[[T, BaseException], object] | None = None,
        max_size: int = 2_000_000,
    ) -> None:
        if not callable(handler):
            raise TypeError(f"the handler must be an async function, not {type(handler).__name__}")
        self._source, self._handler, self._key_of, self._group_of = source_of(policy), handler, key, group
        self._recover, self._on_retry, self._on_give_up = recover, on_retry, on_give_up
        self._max_workers: int = values.named("workers", values.positive_count)(workers)
        self._max_size: int = values.named("max_size", values.positive_count)(max_size)
        self._open, self._thread = False, 0
        self._entries: dict[Hashable, Entry] = {}
        self._ready: deque[Entry] = deque()
        self._waiting = 0
        self._timetable = Timetable[Entry](self._wake)
        self._lines = {gate: Line[Entry](self._wake) for gate in ("breaker", "budget")}
        self._workers: dict[asyncio.Task[None], Worker] = {}
        self._want_room: OrderedDict[asyncio.Event, None] = OrderedDict()

    async def __aenter__(self) -> Self:
        if self._open or self._workers:
            raise RuntimeError("this queue is already running")
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._quiet, self._open, self._thread = asyncio.Event(), True, get_ident()
        telemetry.watch(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for all items, or cancel them if the block raised."""
        try:
            if error is None:
                await self.join()
        finally:
            self._open, self._thread = False, 0
            for key in list(self._entries):
                self.cancel(key)
            for worker in self._workers.values():
                worker.cancel()
            self._offer_room()
            for line in self._lines.values():
                line.clear()
            self._timetable.clear()
            self._ready.clear()
            telemetry.unwatch(self)
            if self._workers:
                await asyncio.wait(self._workers)

    def add(
        self,
        item: T,
        *,
        key: Hashable = None,
        after: values.Duration = 0,
        on_give_up: Callable[[T, BaseException], object] | None = None,
    ) -> None:
        """Queue an item without waiting for it. `after` puts off its first attempt."""
        entry = self._new_entry(item, key, after)
        if len(self._entries) >= self._max_size and entry.key not in self._entries:
            raise asyncio.QueueFull(f"the queue holds its max_size of {self._max_size} keys; submit waits for room")
        entry.hooks = (on_give_up,) if on_give_up else ()
        self._put(entry)

    async def submit(self, item: T, *, key: Hashable = None, after: values.Duration = 0) -> R:
        """Queue an item, and return its result or raise its last error.

        Cancelling this cancels the item, unless someone else submitted or added the same key.
        """
        entry = self._new_entry(item, key, after)
        key = entry.key
        if self._want_room or not self._has_room(key):
            await self._wait_for_room(key)
        outcome: asyncio.Future[R] = self._loop.create_future()
        entry.submitters = [outcome]
        self._put(entry)
        try:
            return await outcome
        except asyncio.CancelledError:
            self._withdraw(key, outcome)
            raise

    def cancel(self, key: Hashable) -> bool:
        """End a key as cancelled, interrupting its handler if that is running. False if it is not here."""
        if (entry := self._entries.get(key)) is None:
            return False
        if entry.again is not None:
            _deliver(entry.again, None, asyncio.CancelledError())
            entry.again = None
        self._cancel(entry)
        return True

    def attempt(self, key: Hashable) -> Attempt:
        """For a handler: the running attempt of its key, with its `number`, `timeout` and `progress()`."""
        entry = self._entries.get(key)
        if entry is None or entry.worker is None or not entry.worker.running:
            raise KeyError(f"no attempt is running for the key {values.shown(key)}")
        return entry.worker.attempt(entry)  # type: ignore[no-any-return]

    async def join(self) -> None:
        """Wait until every item has ended, and its hooks have run."""
        await asyncio.sleep(0)  # lets tasks that were just made to submit do so
        while self._entries or self._workers or self._want_room:
            self._quiet.clear()
            await self._quiet.wait()
            await asyncio.sleep(0)

    def __len__(self) -> int:
        """Keys that have not ended."""
        return len(self._entries)

    def __bool__(self) -> bool:
        return True

    def _new_entry(self, item: T, key: Hashable, after: values.Duration) -> Entry:
        if self._thread != get_ident():
            if self._open:
                raise RuntimeError(
                    "the queue belongs to another thread; use loop.call_soon_threadsafe(queue.add, item)"
                )
            raise RuntimeError("the queue is not running: add items inside `async with RetryQueue(...) as queue`")
        if key is None:
            key = self._key_of(item) if self._key_of else item
        try:
            hash(key)
        except TypeError:
            raise TypeError(f"a {type(key).__name__} cannot be a key, as it is not hashable; give key=") from None
        group = None
        if self._group_of:
            hash(group := self._group_of(item))  # here, where the caller sees the error
        return Entry(key, item, group, tracing.get_current(), clock.current.now() + _after(after) if after else 0.0)

    def _put(self, entry: Entry) -> None:
        known = self._entries.setdefault(entry.key, entry)
        if known is entry and not entry.due:
            self._make_ready(entry)
        elif known is entry:
            self._schedule(entry)
        elif known.worker is not None and (known.worker.running or known.worker.cancelled):
            if known.again is None:
                known.again = entry
            else:
                known.again.absorb(entry)
                known.again.due = min(known.again.due, entry.due)
        else:
            known.absorb(entry)
            # An `after` can be brought forward. A backoff, or a wait for a gate, cannot.
            if known.due and entry.due < known.due and known.wait is not None:
                known.due = entry.due
                self._stop_waiting(known)
                self._schedule(known)

    def _schedule(self, entry: Entry) -> None:
        if entry.due:
            self._park(entry, entry.due)
            self._timetable.add(entry, entry.due)
        else:
            self._make_ready(entry)

    def _make_ready(self, entry: Entry) -> None:
        self._ready.append(entry)
        if len(self._workers) < self._max_workers:
            self._hire()

    def _hire(self) -> None:
        worker = Worker(self)
        self._workers[worker.task] = worker
        worker.task.add_done_callback(self._dismiss)

    def _dismiss(self, task: "asyncio.Task[None]") -> None:
        del self._workers[task]
        if self._ready and self._open:
            self._hire()
        elif not (self._workers or self._entries):
            self._quiet.set()

    def _park(self, entry: Entry, due: float = 0.0) -> None:
        begin_wait(entry)
        entry.worker, entry.due = None, due
        self._waiting += 1

    def _stop_waiting(self, entry: Entry) -> None:
        entry.wait = None
        self._waiting -= 1

    def _wake(self, entry: Entry) -> None:
        self._stop_waiting(entry)
        self._make_ready(entry)

    def _retry(self, entry: Entry, retry_at: float) -> None:
        if entry.again is not None:  # the retry serves as that run
            entry.absorb(entry.again)
            entry.again = None
        self._park(entry)
        self._timetable.add(entry, retry_at)

    def _hold(self, entry: Entry, gate: str, ask_again_in: float, deadline: float | None) -> None:
        _leave_gates(entry)
        self._park_until(entry, deadline)
        self._lines[gate].add(entry, ask_again_in)

    def _park_until(self, entry: Entry, deadline: float | None) -> None:
        """It waits for a gate, but no longer than its deadline."""
        self._park(entry)
        if deadline is not None:
            self._timetable.prune(self._waiting)
            self._timetable.add(entry, deadline)

    def _granter(self, entry: Entry) -> Callable[[], object]:
        def granted() -> None:
            if entry.passage is not None and entry.wait is not None:
                self._stop_waiting(entry)
                self._ready.appendleft(entry)  # it holds a slot, which must not lie idle behind a long queue
                if len(self._workers) < self._max_workers:
                    self._hire()

        return lambda: self._loop.call_soon_threadsafe(granted)

    def _end(self, entry: Entry, result: Any, error: BaseException | None, healthy: bool | None = None) -> None:
        if entry.passage is not None:
            _leave_gates(entry, healthy)
        if entry.submitters:
            _deliver(entry, result, error)
        entry.worker = entry.item = entry.error = None
        entry.wait = _ENDED
        if entry.again is not None:
            self._entries[entry.key] = entry.again
            self._schedule(entry.again)
            return
        del self._entries[entry.key]
        if self._want_room:
            self._offer_room()
        if not self._entries:
            self._entries.clear()  # an emptied dict keeps its largest table until it is cleared
            self._timetable.prune(0)
            self._quiet.set()

    def _cancel(self, entry: Entry) -> None:
        if entry.worker is not None:
            entry.worker.cancel()  # it ends the entry once the handler has unwound
            return
        if entry.wait is not None:
            self._stop_waiting(entry)
        self._end(entry, None, asyncio.CancelledError())
        self._timetable.prune(self._waiting)

    def _withdraw(self, key: Hashable, outcome: "asyncio.Future[R]") -> None:
        current = self._entries.get(key)
        for entry in (current, current.again) if current else ():
            if entry is not None and entry.submitters and outcome in entry.submitters:
                entry.submitters.remove(outcome)
                if entry.submitters or entry.hooks is not None:
                    return
                if entry is current:
                    self._cancel(entry)
                elif current is not None:
                    current.again = None

    def _has_room(self, key: Hashable) -> bool:
        return len(self._entries) < self._max_size or key in self._entries

    async def _wait_for_room(self, key: Hashable) -> None:
        """In turn, so that an older item never replaces a newer one with the same key."""
        woken = asyncio.Event()
        self._want_room[woken] = None
        try:
            while self._open and not (next(iter(self._want_room)) is woken and self._has_room(key)):
                woken.clear()
                await woken.wait()
        finally:
            del self._want_room[woken]
            self._offer_room()
            self._quiet.set()
        if not self._open:
            raise asyncio.CancelledError

    def _offer_room(self) -> None:
        if self._want_room:
            next(iter(self._want_room)).set()

    def _census(self) -> tuple[str, dict[str, int]]:
        running, waiting = sum(worker.running for worker in list(self._workers.values())), self._waiting
        ready = max(0, len(self._entries) - waiting - running)
        return self._source.current.name, {"ready": ready, "waiting": waiting, "running": running}


def _leave_gates(entry: Entry, healthy: bool | None = None) -> None:
    if entry.passage is not None:
        entry.passage.leave(healthy)
        entry.passage = None


def _deliver(entry: Entry, result: Any, error: BaseException | None) -> None:
    if isinstance(error, StopIteration):  # a future refuses to carry one
        stop, error = error, RuntimeError("the handler raised StopIteration")
        error.__cause__ = stop
    for outcome in entry.submitters or ():
        if outcome.done():
            continue
        if error is None:
            outcome.set_result(result)
        elif isinstance(error, asyncio.CancelledError):
            outcome.cancel()
        else:
            outcome.set_exception(error)
