"""Noting where a file or an iterator stands, and putting it back there for a retry.

An input that is noted `late`, after an attempt, is fit for a retry only if it still stands at its very beginning.
"""

import contextlib
import inspect
import io
import opcode
import operator
import os
import weakref
from collections.abc import Callable
from typing import Any

from holdoff import marks, telemetry

# The notes of the calls in progress, by file.
_users: "weakref.WeakValueDictionary[int, set[_File]]" = weakref.WeakValueDictionary()


class Input:
    def rewind(self) -> bool:
        """Put it back where it was noted. False if that cannot be done."""
        raise NotImplementedError

    def take(self, function: object) -> None:
        """A call of this function has begun to use it."""

    def let_go(self) -> None:
        """That call has ended."""


class _OneShot(Input):
    """It cannot be put back, but may show that it has not been read."""

    def __init__(self, is_unread: Callable[[], bool] = lambda: False) -> None:
        self._is_unread = is_unread

    def rewind(self) -> bool:
        return self._is_unread()


class _MovingOn(Input):
    """An iterator that may be meant to go on from where the last attempt left it."""

    def __init__(self, iterator: Any, unread: Input) -> None:
        self._iterator, self._unread, self._has_warned = iterator, unread, False

    def rewind(self) -> bool:
        if _is_used_up(self._iterator):
            return False
        if not (self._has_warned or self._unread.rewind()):
            self._has_warned = True
            message = "a retry gets a %s that an attempt may have read from. If that is meant, pass rewind=False"
            telemetry.logger.warning(message, type(self._iterator).__name__)
        return True


class _File(Input):
    def __init__(self, file: Any, start: int, is_output: bool) -> None:
        self._file, self._start, self._is_output = file, start, is_output
        self._users: set[_File] = set()
        self._is_shared = False

    def take(self, function: object) -> None:
        self._function, self._strand = function, marks.strand()
        self._users = _users.setdefault(id(self._file), set())
        self._users.add(self)
        for other in self._users - {self}:
            # Another function on the same thread and task is one that this call is nested in.
            if other._function is function or (self._is_output and other._strand != self._strand):
                self._is_shared = other._is_shared = True

    def let_go(self) -> None:
        self._users.discard(self)

    def rewind(self) -> bool:
        file = self._file
        # Calls that overlap on one file find their own places in it. To move or cut it would undo the others' work.
        if self._is_shared or _position(file) == self._start:
            return True
        try:
            if self._is_output and file.seek(0, os.SEEK_END) > self._start:
                file.truncate(self._start)
            file.seek(self._start)
        except Exception:
            return False
        return _position(file) == self._start


def note_file(file: Any, late: bool) -> Input | None:
    """None for a file that a retry leaves alone: a log, a connection, or one that is closed already."""
    if getattr(file, "closed", False) is True:
        return _OneShot() if late else None
    is_writable = _says(file, "writable")
    if is_writable and not _says(file, "seekable"):
        return None
    start = _position(file)
    is_output = is_writable and start is not None and _is_at_end(file, start)
    if is_writable and (not _says(file, "readable") or (is_output and not late)) and _is_a_log(file):
        return None
    return _OneShot() if start is None or (late and start) else _File(file, start, is_output)


def note_iterator(iterator: Any, late: bool, is_body: bool) -> Input | None:
    """A body must be unread. Any other iterator only must not have been used up, since a retry would find it empty.

    None for a cursor or a connection, which can be iterated but is not the work's input.
    """
    unread = _watch_for_reads(iterator, late)
    if is_body or unread is None:
        return unread
    return None if _is_used_up(iterator) else _MovingOn(iterator, unread)


def _watch_for_reads(iterator: Any, late: bool) -> Input | None:
    if inspect.isgenerator(iterator):
        return _OneShot(lambda: inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED)
    if inspect.isasyncgen(iterator):
        return _OneShot(lambda: _has_not_begun(iterator))
    if any(hasattr(iterator, name) for name in ("execute", "send", "send_bytes", "write")):
        return None
    left = -1 if late or not hasattr(iterator, "__length_hint__") else operator.length_hint(iterator, -1)
    return _OneShot(lambda: left >= 0 and operator.length_hint(iterator, -1) == left)


def _is_used_up(iterator: Any) -> bool:
    if inspect.isgenerator(iterator):
        return iterator.gi_frame is None
    if inspect.isasyncgen(iterator):
        return iterator.ag_frame is None
    return operator.length_hint(iterator, 1) == 0 if hasattr(iterator, "__length_hint__") else False


def _has_not_begun(generator: Any) -> bool:
    if (frame := generator.ag_frame) is None:
        return False
    if hasattr(generator, "ag_suspended"):  # from Python 3.12
        return not (generator.ag_suspended or generator.ag_running)
    return bool(frame.f_code.co_code[frame.f_lasti] == opcode.opmap["RETURN_GENERATOR"])


def _says(file: Any, question: str) -> bool:
    with contextlib.suppress(Exception):
        return bool(getattr(file, question)())
    return False


def _position(file: Any) -> int | None:
    with contextlib.suppress(Exception):  # a pipe, a closed file, or text that is being iterated
        return operator.index(file.tell())
    return None


def _is_at_end(file: Any, position: int) -> bool:
    """Whether the position is the file's end. The file is not moved, since another thread may be using it."""
    file = getattr(file, "_file", file)  # a spooled file would go to disk if it were asked for its number
    with contextlib.suppress(Exception):
        in_memory = isinstance(file, io.BytesIO | io.StringIO)
        return position >= (len(file.getvalue()) if in_memory else os.fstat(file.fileno()).st_size)
    return False


def _is_a_log(output: Any) -> bool:
    is_text = getattr(output, "encoding", None) is not None or isinstance(output, io.TextIOBase)
    appends = str(getattr(output, "mode", "")).startswith("a")
    return is_text or appends or getattr(output, "name", None) in ("<stdout>", "<stderr>")
