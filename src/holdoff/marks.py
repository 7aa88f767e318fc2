"""Putting a give-up on an exception, and telling an inner policy's give-up from somebody else's.

One exception object can reach many callers, as that of a batch, a mock or a shared request does. When one of them
gives up, the others must not take its mark for the work of a policy inside their own attempts.
"""

import itertools
import opcode
import sys
from typing import Any

from holdoff.core.decision import Decision
from holdoff.core.outcome import ATTRIBUTE, GiveUp, why

_STAMP, _RAISE = "_holdoff_stamp", bytes([opcode.opmap["RAISE_VARARGS"]])
_serials = itertools.count(1)
latest = 0  # the serial of the latest mark


class _Stamp:
    """When a mark was made, by whom, and how its maker came by the error."""

    __slots__ = ("by", "is_nested", "serial", "site", "task")

    def __init__(self, error: BaseException, serial: int, by: int, is_nested: bool) -> None:
        self.serial, self.by, self.is_nested, self.site = serial, by, is_nested, _raise_site(error)
        self.task = _current_task()  # until the tasks that were woken with it have run
        if self.task is not None:
            self.task.get_loop().call_soon(setattr, self, "task", None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # it means nothing in another process

    def is_a_siblings(self, error: BaseException) -> bool:
        """Whether its maker had the error from the same source as the asker, rather than passing it on."""
        if self.is_nested:
            return False
        asker = self.task and _current_task()
        woken_together = asker and asker is not self.task and asker.get_loop() is self.task.get_loop()
        return bool(woken_together) or self.site == _raise_site(error)  # an inner policy would have raised it again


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
    attributes["__notes__"] = [*others, f"{prefix}{decision}"]


def inner_give_up(error: BaseException, since: int, asker: object) -> GiveUp | None:
    """The error's give-up, if a policy inside the asker's attempt made it. `since` is `latest` when that began."""
    stamp = vars(error).get(_STAMP)
    if stamp and (stamp.serial <= since or stamp.by == id(asker) or stamp.is_a_siblings(error)):
        return None
    return why(error)


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    return asyncio.current_task(loop) if asyncio and loop else None


def _raise_site(error: BaseException) -> object:
    """The last `raise` statement that the error came through, or None if only built-in code raised it."""
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if code.co_code[entry.tb_lasti : entry.tb_lasti + 1] == _RAISE:
            return code, entry.tb_lasti
        entry = entry.tb_next
    return None
