"""Which kinds can be retried for ever.

A kind that a total sees cannot. One that no deadline sees either always can: progress resets every consecutive
limit, and patience empties every window. Under a deadline, an endless run must from some point take no time at all.
Then one move, repeated, takes none either, so it is enough to look for such a move and a way to reach it in time.
"""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator

import attrs

from holdoff.analysis.check.adversary import START, Adversary, Move, Run, due
from holdoff.analysis.check.pace import TABLE_SIZE
from holdoff.core.state import State
from holdoff.rules.limits import ConsecutiveLimit, TotalLimit, WindowLimit

WITNESS_RETRIES = 100
SEARCH_STEPS = 200_000


class Undecided(Exception):
    """The search for a way into a loop ran out of steps."""


@attrs.frozen
class EndlessRun:
    """`move`, then `period - 1` failures without progress, over and over."""

    move: Move
    period: int
    gap: float  # the mean seconds from one attempt to the next, at least
    prefix: Run = attrs.Factory(list)

    def run(self) -> Run:
        period = min(self.period, TABLE_SIZE)  # more frequent progress loops just as well
        lap = [(self.move, 1), (Move(self.move.kind), period - 1)]
        return self.prefix + lap * max(2, math.ceil(WITNESS_RETRIES / period))


def find_loop(adversary: Adversary, kind: str) -> EndlessRun | None:
    """The fastest way to repeat the kind for ever, or None if there is none. May raise `Undecided`."""
    if adversary.seeing(kind, TotalLimit):
        return None
    if adversary.deadline(kind) == math.inf:
        return min(_loops(adversary, kind), key=lambda loop: loop.gap)
    moves = [move for move in (Move(kind), Move(kind, 0.0)) if _can_become_free(adversary, move)]
    for find_prefix in (_repeat, _search):
        for move in moves:
            if (prefix := find_prefix(adversary, move)) is not None:
                return EndlessRun(move, 1, 0.0, prefix)
    return None


def _loops(adversary: Adversary, kind: str) -> Iterator[EndlessRun]:
    """The loops of one kind with one running time. They differ in which delay rules they reset, and how often."""
    counters, paces = adversary.seeing(kind, ConsecutiveLimit), adversary.paces(kind)
    window_gap = max((rule.per / rule.retries for rule in adversary.seeing(kind, WindowLimit)), default=0.0)
    if not counters:
        yield EndlessRun(Move(kind), 1, max([window_gap, *(pace.last for pace in paces)]))
    longest = min((rule.retries for rule in counters), default=TABLE_SIZE)
    listed = min(longest, max((len(pace.waits) for pace in paces), default=1))
    for ran_for in adversary.reset_times([kind]):
        if any(ran_for < rule.min_progress for rule in counters):
            continue
        spent = ran_for
        for earlier in range(listed):
            wait = max((pace.wait(earlier) if pace.reset_after <= ran_for else pace.last for pace in paces), default=0)
            spent += wait
            yield EndlessRun(Move(kind, ran_for), earlier + 1, max(window_gap, spent / (earlier + 1)))
        if counters and spent > wait * listed:  # the last wait is below the mean, so more of them lower it
            yield EndlessRun(
                Move(kind, ran_for), longest, max(window_gap, (spent + wait * (longest - listed)) / longest)
            )


def _can_become_free(adversary: Adversary, move: Move) -> bool:
    """Whether each rule, taken alone, lets the move be repeated in no time before the deadline."""
    kind, progresses = move.kind, move.ran_for is not None
    if adversary.seeing(kind, WindowLimit):
        return False
    if any(rule.min_progress or not progresses for rule in adversary.seeing(kind, ConsecutiveLimit)):
        return False
    for pace in adversary.paces(kind):
        if progresses and not pace.reset_after:
            if pace.wait(0):
                return False
        elif pace.last or max(itertools.accumulate(pace.waits)) >= adversary.deadline(kind):
            return False
    return True


def _is_free(adversary: Adversary, state: State, move: Move) -> bool:
    after = adversary.play(state, move)
    return after is not None and due(after) == due(state) and adversary.position(after) == adversary.position(state)


def _repeat(adversary: Adversary, move: Move) -> Run | None:
    """A run that leads into the loop by making its move until every schedule is at its last wait."""
    times = 1 + max((pace.settles for pace in adversary.paces(move.kind)), default=0)
    state = START
    for _ in range(times):
        if (after := adversary.play(state, move)) is None:
            return None
        state = after
    return [(move, times)]


def _search(adversary: Adversary, goal: Move) -> Run | None:
    """Search all runs, earliest first, for a way into the loop. Other moves can line up two schedules' long waits."""
    moves, stop, order = adversary.moves(adversary.kinds), adversary.work + SEARCH_STEPS, itertools.count(1)
    heap: list[tuple[float, int, State, Run]] = [(0.0, 0, START, [])]
    room_at: dict[Hashable, list[tuple[int, ...]]] = {}
    while heap:
        _, _, state, run = heapq.heappop(heap)
        room, earlier = adversary.room(state), room_at.setdefault(adversary.position(state), [])
        if any(all(a >= b for a, b in zip(other, room, strict=True)) for other in earlier):
            continue
        earlier.append(room)
        if _is_free(adversary, state, goal):
            return run
        if adversary.work > stop:
            raise Undecided
        for move in moves:
            if (after := adversary.play(state, move)) and due(after) < adversary.deadline(goal.kind):
                heapq.heappush(heap, (due(after), next(order), after, [*run, (move, 1)]))
    return None
