"""Where a pool's items are while no worker has them: ready, or waiting for a time or a gate. Waiting takes no task.

A million items may be held back by one gate. They wait in a lane, holding nothing, and only a few at a time are let
out to ask the gate again. So a long lane costs little while its gate is shut, and empties quickly once it opens.
Once one has been sent to the back of a lane for all, new items of its group follow without asking.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Hashable
from math import inf
from typing import Any, Generic, Protocol, TypeVar

from holdoff.engine.execution import Execution
from holdoff.engine.host import Host
from holdoff.gates.line import FIRSTS_PER_RETRY, WAITED_FOR
from holdoff.gates.protocol import SHORTEST_WAIT, Gate, Refusal, Request, Wait, lock_of, watchers_of

_ASK_AGAIN_SECONDS = 0.1  # after a refusal that names no time, and the longest that one item pauses its lane
_MOST_UNASKED = 64  # items that one `take` moves to a lane, so that a burst of them cannot stall its caller
_REMOVED = -1  # as an item's `wait_id`: it matches no place, and `take` passes the item over


class Timer(Protocol):
    def cancel(self) -> None: ...


class Item:
    """What the scheduler keeps on each item. Both start as None."""

    __slots__ = ("lane", "wait_id")

    # Which wait it is in. A place in a heap is not removed when the wait ends early: it just no longer matches.
    wait_id: int | None
    lane: "_Lane | None"  # that it has been let out of, and counts against

    @property
    def is_retry(self) -> bool:
        raise NotImplementedError

    def may_wait_unasked(self, group: Hashable) -> bool:
        """Whether it is a first attempt of that group, whose wait no time limit or stop could cut short."""
        return False


I = TypeVar("I", bound=Item)  # noqa: E741


def _holds_all(gate: Gate, scope: Hashable) -> bool:
    """Whether a wait in its line is one for every item of that sort: a limiter's scope is whether it is a retry."""
    return gate.role in WAITED_FOR and not gate.per_group and (scope is None or isinstance(scope, bool))


class _Lane(Request):
    """Those whom one gate holds back. It is a request only so that a change to the gate can wake it."""

    def __init__(self, gate: Gate, scope: Hashable, in_line: bool, room: float) -> None:
        super().__init__()
        self.key, self.gate, self.in_line = (id(gate), scope, in_line), gate, in_line
        self.is_for_all = in_line and _holds_all(gate, scope)
        self.room, self.out = room, 0  # how many may be asking the gate or standing in its line, and how many are
        self.held: list[tuple[float, int, Any]] = []  # a heap, by when each may ask again
        self.paused_until = 0.0
        self.wait_id: int | None = None  # as an item's, for its own timer
        self.timer_at = inf

    @property
    def is_full(self) -> bool:
        return self.out >= self.room or bool(self.held)


class Scheduler(Generic[I]):
    """`on_ready` is called for each item that becomes ready. `call_soon` must be safe from any thread.

    Up to `line_room` items stand in any one line of a gate, so that a pool does not crowd out the gate's other users.
    First attempts and retries that are ready share the workers as they would share a limiter.
    """

    def __init__(
        self,
        host: Host,
        line_room: float,
        on_ready: Callable[[], object],
        call_soon: Callable[[Callable[[], object]], object],
        call_later: Callable[[float, Callable[[], object]], Timer],
    ) -> None:
        self._host, self._line_room = host, line_room
        self._on_ready, self._call_soon, self._call_later = on_ready, call_soon, call_later
        self.waiting = 0
        self._ready: deque[I] = deque()
        self._urgent: deque[I] = deque()  # back from a gate, whose slot or token must not lie idle
        self._ready_retries: deque[I] = deque()
        self._urgent_retries: deque[I] = deque()
        self._overtakes = 0  # by first attempts, since a retry was last taken
        self._lanes: dict[Hashable, _Lane] = {}
        self._backlog: tuple[_Lane, Hashable] | None = None  # where a first attempt was last sent, and its group
        self._waits = itertools.count()
        self._delays: list[tuple[float, int, Any, bool]] = []  # a heap of items and lanes, and whether each is urgent
        self._places = 0  # put in the lanes' heaps since they were last pruned
        self._timer: Timer | None = None
        self._timer_at = inf

    def has_ready(self) -> bool:
        return bool(self._urgent or self._ready or self._urgent_retries or self._ready_retries)

    def take(self) -> I | None:
        if self._ready and self._backlog is not None:
            self._line_up(*self._backlog)
        while True:
            ready = self._urgent or self._ready
            if retries := self._urgent_retries or self._ready_retries:
                if ready and self._overtakes < FIRSTS_PER_RETRY:
                    self._overtakes += 1
                else:
                    ready, self._overtakes = retries, 0
            if not ready:
                return None
            if (item := ready.popleft()).wait_id is None:
                return item

    def put(self, item: I) -> None:
        """Make an item ready, whatever time it was waiting for."""
        if item.wait_id is not None:
            item.wait_id, self.waiting = None, self.waiting - 1
        self._ready.append(item)
        self._on_ready()

    def put_at(self, item: I, due: float) -> None:
        """Make an item ready at a time, in place of any that it was waiting for."""
        self._delay(item, self._begin_wait(item), due, urgent=False)

    def hold(self, item: I, execution: Execution, answer: Wait | Refusal) -> bool:
        """Set aside an item that a gate holds back. False if its execution was cancelled, and need not be kept."""
        admission, now = execution.admission, self._host.now()
        assert admission is not None
        assert admission.gate is not None
        request, in_line = admission.request, isinstance(answer, Wait) and answer.in_line
        seconds = answer.seconds if isinstance(answer, Wait) else answer.retry_after or _ASK_AGAIN_SECONDS
        scope = request.group if answer.scope is ... else answer.scope
        wait_id = self._begin_wait(item)
        if item.lane and item.lane.is_for_all and in_line and _holds_all(admission.gate, scope):
            lane = item.lane  # those behind it there would get no further
        else:
            lane = self._lane(admission.gate, scope, in_line)
        is_back = item.lane is lane
        # One that has stood in a line stays in the next, or a whole backlog could go to and fro between two.
        # So does one that may borrow a slot, since those ahead of it may be waiting for its lender.
        stays = admission.loan is not None or (item.lane and item.lane.in_line)
        if in_line and (stays or not lane.is_full):
            if not is_back:
                self.passed(item)
                item.lane, lane.out = lane, lane.out + 1
            request.waker = lambda: self._call_soon(lambda: self._wake(item, wait_id, urgent=True))
            self._delay(item, wait_id, now if request.woken else min(now + seconds, execution.latest_start), True)
            return True
        due = 0.0 if in_line or request.woken else now + max(seconds, SHORTEST_WAIT)
        execution.cancel()
        self._backlog = (lane, request.group) if lane.is_for_all and not item.is_retry else None
        self._park(item, wait_id, lane, due)
        self._delay(item, wait_id, execution.latest_start, urgent=False)
        if is_back:
            lane.paused_until = min(due, now + _ASK_AGAIN_SECONDS)
        self.passed(item)
        self._let_out(lane, now)
        return False

    def passed(self, item: I) -> None:
        """An item is no longer held back, so the next in its lane may go."""
        if (lane := item.lane) is not None:
            item.lane, lane.out = None, lane.out - 1
            if lane.held or not lane.out:
                self._let_out(lane, self._host.now())

    def remove(self, item: I) -> None:
        """Forget an item, wherever it is."""
        was_waiting, item.wait_id = item.wait_id is not None, _REMOVED
        self.waiting -= was_waiting
        self.passed(item)
        self._prune()

    def clear(self) -> None:
        """Let go of what removed items have left behind."""
        for lane in list(self._lanes.values()):
            self._close(lane)
        for ready in (self._urgent, self._ready, self._urgent_retries, self._ready_retries):
            ready.clear()
        self._delays.clear()
        self._set_timer()

    def _line_up(self, lane: _Lane, group: Hashable) -> None:
        """Move new items straight to the back of a lane, where asking would only put them."""
        for _ in range(_MOST_UNASKED if lane.is_full else 0):
            if not (self._ready and (item := self._ready[0]).wait_id is None and item.may_wait_unasked(group)):
                return
            self._park(item, self._begin_wait(self._ready.popleft()), lane, 0.0)

    def _park(self, item: I, wait_id: int, lane: _Lane, due: float) -> None:
        heapq.heappush(lane.held, (due, wait_id, item))
        self._places += 1
        self._prune()

    def _begin_wait(self, item: I) -> int:
        self.waiting += item.wait_id is None
        item.wait_id = wait_id = next(self._waits)
        return wait_id

    def _wake(self, item: I, wait_id: int, urgent: bool) -> None:
        if item.wait_id == wait_id:
            item.wait_id, self.waiting = None, self.waiting - 1
            if item.is_retry:
                (self._urgent_retries if urgent else self._ready_retries).append(item)
            else:
                (self._urgent if urgent else self._ready).append(item)
            self._on_ready()

    def _lane(self, gate: Gate, scope: Hashable, in_line: bool) -> _Lane:
        key = id(gate), scope, in_line
        if (lane := self._lanes.get(key)) is None:
            lane = self._lanes[key] = _Lane(gate, scope, in_line, self._line_room if in_line else 1)
            lane.waker = lambda: self._call_soon(lambda: self._reopen(lane))
            lock_of(gate).run_soon(watchers_of(gate).setdefault, lane)
        return lane

    def _let_out(self, lane: _Lane, now: float) -> None:
        while lane.held and lane.out < lane.room:
            due, wait_id, item = lane.held[0]
            if item.wait_id == wait_id and (due := max(due, lane.paused_until)) > now:
                if due < lane.timer_at:
                    lane.wait_id, lane.timer_at = next(self._waits), due
                    self._delay(lane, lane.wait_id, due, urgent=True)
                return
            heapq.heappop(lane.held)
            if item.wait_id == wait_id:
                item.lane, lane.out = lane, lane.out + 1
                self._wake(item, wait_id, urgent=True)
        if not (lane.held or lane.out):
            self._close(lane)

    def _reopen(self, lane: _Lane) -> None:
        """Its gate has changed, so the times that it gave no longer hold."""
        lane.held, lane.paused_until = sorted((0.0, wait_id, item) for _, wait_id, item in lane.held), 0.0
        self._backlog = None
        self._let_out(lane, self._host.now())

    def _close(self, lane: _Lane) -> None:
        if self._lanes.get(lane.key) is lane:
            del self._lanes[lane.key]
            lane.wait_id = lane.waker = None
            lock_of(lane.gate).run_soon(watchers_of(lane.gate).pop, lane, None)
            self._backlog = None

    def _delay(self, waiter: I | _Lane, wait_id: int, due: float, urgent: bool) -> None:
        if due < inf:
            self._prune()
            heapq.heappush(self._delays, (due, wait_id, waiter, urgent))
            if due < self._timer_at:
                self._set_timer()

    def _prune(self) -> None:
        """Drop the places that no longer match, once they outnumber the others."""
        if len(self._delays) > 2 * (self.waiting + len(self._lanes)) + 64:
            self._delays[:] = [place for place in self._delays if place[1] == place[2].wait_id]
            heapq.heapify(self._delays)
        if self._places > 2 * self.waiting + 64:
            for lane in self._lanes.values():
                lane.held[:] = sorted(place for place in lane.held if place[1] == place[2].wait_id)
            self._places = self.waiting

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_at = None, inf
        if self._delays:
            self._timer_at = self._delays[0][0]
            self._timer = self._call_later(max(0.0, self._timer_at - self._host.now()), self._ring)

    def _ring(self) -> None:
        now, delays = max(self._host.now(), self._timer_at), self._delays  # a timer may fire a hair early
        while delays and delays[0][0] <= now:
            _, wait_id, waiter, urgent = heapq.heappop(delays)
            if not isinstance(waiter, _Lane):
                self._wake(waiter, wait_id, urgent)
            elif waiter.wait_id == wait_id:
                waiter.timer_at = inf
                self._let_out(waiter, now)
        self._set_timer()
