"""Putting a give-up on an exception, and telling an inner policy's give-up from a sibling's.

One exception object can reach many callers, as that of a batch, a mock or a shared request does. When one of them
gives up, the others must not take its mark for the work of a policy inside their own attempts. In doubt a mark counts
as inner, since that sends less.
"""

import itertools
import opcode
import sys
from threading import get_ident
from types import FrameType
from typing import Any

from holdoff import loops
from holdoff.core.decision import Decision
from holdoff.core.outcome import ATTRIBUTE, GiveUp, own_give_up

_STAMP, _RAISE = "_holdoff_stamp", opcode.opmap["RAISE_VARARGS"]
_serials = itertools.count(1)
latest = 0  # the serial of the latest mark


class _Turn:
    """One turn of an event loop. It is over once the tasks that were already woken when it was made have run."""

    latest: "_Turn | None" = None

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        # By a mark's serial, the frames that were running. They are kept no longer, since they hold the error.
        self.frames: dict[int, set[FrameType]] = {}
        loop.call_soon(self._end)

    def _end(self) -> None:
        self.loop, self.frames = None, {}

    @classmethod
    def current(cls, loop: Any) -> "_Turn":
        if (turn := cls.latest) is None or turn.loop is not loop:
            turn = cls.latest = cls(loop)
        return turn


class _Stamp:
    """When a mark was made, by whom, and how its maker came by the error."""

    __slots__ = ("by", "is_nested", "serial", "source", "strand", "turn")

    def __init__(self, error: BaseException, serial: int, by: int, is_nested: bool) -> None:
        self.serial, self.by = serial, by
        self.is_nested = is_nested
        self.source = None if by else _source(error)  # a queue hands the error on without raising it again
        loop, task = loops.running()
        self.strand, self.turn = id(task) if task else get_ident(), loop and _Turn.current(loop)
        if loop and loop.get_task_factory():  # an eager task runs in its maker, which is no sibling
            self.turn.frames[serial] = _frames_above()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # it means nothing in another process

    def is_a_siblings(self, error: BaseException) -> bool:
        """Whether another thread or task had the error in the same turn as the asker, or from the same source."""
        loop, task = loops.running()
        if self.is_nested or self.strand == (id(task) if task else get_ident()):
            return False
        frames = self.turn and self.turn.frames.get(self.serial)
        if frames and hasattr(task, "get_coro") and getattr(task.get_coro(), "cr_frame", None) in frames:
            return False
        return bool(loop and self.turn and self.turn.loop is loop) or (
            self.source is not None and self.source == _source(error)
        )


def mark(error: BaseException, policy: str, decision: Decision, by: object = None) -> None:
    """Put the give-up on the error, as data and as a note."""
    global latest
    latest = serial = next(_serials)
    attributes, failure = vars(error), decision.failure  # works on frozen exceptions too
    is_nested = failure is not None and failure.code.startswith("gave_up:")
    attributes[_STAMP] = _Stamp(error, serial, 0 if by is None else id(by), is_nested)
    attributes[ATTRIBUTE] = GiveUp(
        policy, decision.rule or "", decision.attempts, failure, decision.count, decision.limit
    )
    # One exception object can be raised by many calls. It keeps the latest note from each policy.
    prefix, notes = f"holdoff: policy {policy} ", attributes.get("__notes__")
    others = [note for note in notes if not str(note).startswith(prefix)] if notes else []
    attributes["__notes__"] = [*others, f"holdoff: {attributes[ATTRIBUTE]}"]


def inner_give_up(error: BaseException, since: int, asker: object) -> GiveUp | None:
    """The error's give-up, if a policy inside the asker's attempt made it. `since` is `latest` when that began."""
    stamp = vars(error).get(_STAMP)
    if stamp and (stamp.serial <= since or stamp.by == id(asker) or stamp.is_a_siblings(error)):
        return None
    return own_give_up(error)


def since(serial: int, asker: object = None) -> Any:
    return lambda error: inner_give_up(error, serial, asker)


def strand() -> int:
    """The id of the running task, or else of the thread."""
    task = loops.running()[1]
    return id(task) if task else get_ident()


def _source(error: BaseException) -> object:
    """The last `raise` that the error came through, or the line that asked a thread's future for it.

    None for a driver's own `raise`: whoever has the error from there is outside that driver.
    """
    source, entry = None, error.__traceback__
    while entry is not None:
        frame, at = entry.tb_frame, entry.tb_lasti
        if (module := frame.f_globals.get("__name__")) != "concurrent.futures._base":
            source = frame.f_code, at
        if 0 <= at < len(instructions := frame.f_code.co_code) and instructions[at] == _RAISE:
            return None if module == "holdoff.drivers.raising" else source
        entry = entry.tb_next
    return source


def _frames_above() -> set[FrameType]:
    found: set[FrameType] = set()
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        found.add(frame)
        frame = frame.f_back
    return found
