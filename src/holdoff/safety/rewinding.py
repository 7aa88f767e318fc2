"""Noting where a call's files and iterators stand, and putting them back there for a retry.

Each note is a check: it puts its input back if that is safe, and says whether the input is now as it was. An input that
is noted `late`, after an attempt, passes only while it stands at its very beginning.
"""

import contextlib
import inspect
import io
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import CoroutineType
from typing import Any, NamedTuple

Check = Callable[[], bool]

_SAMPLE = 65_536  # so much of a file, on either side of its position, is compared to tell whether it was written

# The iterators whose `__length_hint__` changes whenever they move. That of any other class is only a hint.
_SIZED: list[Iterable[Any]] = ["", "é", b"", (), range(0), set(), deque(), {}, {}.values(), {}.items(), reversed([])]
_COUNTED: set[type] = {type(iter(each)) for each in _SIZED}
_LIST_ITERATOR: type = type(iter([]))

_lock = threading.Lock()
_users_of: "weakref.WeakValueDictionary[int, _Users]" = weakref.WeakValueDictionary()  # by a file's id


class Notes:
    """What one call has noted."""

    def __init__(self, cuts_writes: bool) -> None:
        self._cuts_writes, self._has_begun = cuts_writes, False
        self._checks: dict[int, tuple[object, Check | None]] = {}  # by id, with the input, so that no id is used twice
        self._checks_after_error: list[Check] = []
        self._files: dict[int, _File] = {}  # those that it may move, until the call ends

    def add(self, found: Iterable[tuple[Any, str, bool]], late: bool) -> None:
        for value, sort, is_enclosed in found:
            if id(value) in self._checks:
                continue
            if sort == "file":
                check = self._note_file(value, late)
            elif is_enclosed:
                check = _note_own_iterator(value)
            elif sort == "cursor":
                check = _never if late or _get(value, "description") is not None else None
            else:
                check = _note_iterator(value, late)
            self._checks[id(value)] = value, check

    def add_named(self, iterators: Iterable[Any]) -> None:
        """Note a lambda's own iterators. A poll may take their next item each time, so only an error counts."""
        self._checks_after_error += filter(None, (_note_iterator(each, late=False) for each in iterators))

    def put_back(self, after_error: bool) -> bool:
        checks = [check for _, check in self._checks.values() if check is not None]
        return all(check() for check in (self._checks_after_error + checks if after_error else checks))

    def close(self) -> None:
        files, self._files = self._files, {}
        for file in files.values() if self._has_begun else ():
            file.users.current.discard(file)

    def _note_file(self, file: Any, late: bool) -> Check | None:
        if _get(file, "closed") is True:
            return _never if late else None
        if _is_a_log(file, late):
            return None
        start = _position(file) if hasattr(file, "seek") and _says(file, "seekable", True) else None
        if start is None or (late and start):
            return _never
        if late:
            return lambda: _position(file) == 0
        noted = self._files[id(file)] = _File(file, start, self._cuts_writes)
        return noted.put_back

    def begin(self, outer: "list[Notes]") -> None:
        """Count the call among its files' users. `outer` are the notes of the calls that it is nested in."""
        if self._has_begun:
            return
        self._has_begun = True
        with _lock:
            for key, file in self._files.items():
                file.join([each for notes in outer if (each := notes._files.get(key))])


class _Users:
    """The calls that use one file."""

    def __init__(self) -> None:
        self.current, self.so_far = weakref.WeakSet[_File](), 0


class _Contents(NamedTuple):
    size: int
    sample: bytes | str | None
    changed_at: int | None  # of a file on disk that is larger than its sample


class _File:
    """One call's note of a file that can seek."""

    users: _Users

    def __init__(self, file: Any, start: int, cuts_writes: bool) -> None:
        self._file, self._start, self._cuts_writes = file, start, cuts_writes
        self._is_writable, self._is_readable = _is_writable(file), _says(file, "readable", True)
        self._contents = _contents(file, start) if self._is_writable else None

    def join(self, outer: "list[_File]") -> None:
        """Count this call among the file's users. `outer` are the notes of the calls that it is nested in."""
        self.users = users = _users_of.setdefault(id(self._file), _Users())
        users.so_far += 1
        # It has had the file to itself for as long as this equals `users.so_far`.
        self._alone_at = users.so_far if len(users.current) == len(outer) else -sys.maxsize
        users.current.add(self)
        for each in outer:
            each._alone_at += 1

    def put_back(self) -> bool:
        file, has_moved = self._file, _position(self._file) != self._start
        is_written = self._is_writable and self._is_written(has_moved)
        if not (has_moved or is_written):
            return True
        if self._alone_at != self.users.so_far:  # to move it would undo another call's work
            return False
        if is_written and not self._cut_back():
            return False
        _ask(file.seek, self._start)
        return _position(file) == self._start

    def _is_written(self, has_moved: bool) -> bool:
        if (before := self._contents) is None or (now := _contents(self._file, self._start)) is None:
            return has_moved
        is_touched = None not in (before.changed_at, now.changed_at) and before.changed_at != now.changed_at
        return is_touched or now[:2] != before[:2] or (has_moved and not self._is_readable)

    def _cut_back(self) -> bool:
        before, now = self._contents, _contents(self._file, self._start)
        if not self._cuts_writes or before is None or now is None or now.size < before.size:
            return False
        try:
            self._file.truncate(before.size)
        except Exception:
            return False
        self._contents = _contents(self._file, self._start)
        return True


def _never() -> bool:
    return False


def _note_iterator(iterator: Any, late: bool) -> Check | None:
    """No iterator can be put back, but some can prove that they have not moved."""
    if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator):
        return None if _frame(iterator) is None and not late else lambda: _has_not_begun(iterator)
    if type(iterator) is _LIST_ITERATOR:  # its list may grow as it is read, so its index is compared
        index = (0,) if late else iterator.__reduce__()[2:]
        return lambda: bool(iterator.__reduce__()[2:] == index)
    if type(iterator) in _COUNTED and not late:
        left = iterator.__length_hint__()
        return lambda: bool(iterator.__length_hint__() == left)
    return _never


def _note_own_iterator(iterator: Any) -> Check | None:
    """An enclosed iterator may be meant to move on. But a generator that has run to its end has nothing for a retry."""
    return None if _frame(iterator) is None else lambda: _frame(iterator) is not None


def _frame(iterator: Any) -> Any:
    """That of a generator which has not ended, or else None."""
    if inspect.isgenerator(iterator):
        return iterator.gi_frame
    return iterator.ag_frame if inspect.isasyncgen(iterator) else None


def _has_not_begun(generator: Any) -> bool:
    if inspect.isgenerator(generator):
        return inspect.getgeneratorstate(generator) == inspect.GEN_CREATED
    if sys.version_info >= (3, 12):
        return inspect.getasyncgenstate(generator) == inspect.AGEN_CREATED
    return generator.ag_frame is not None and generator.ag_frame.f_lasti <= 0  # one with a closure cannot prove it


def _ask(question: Callable[..., Any], *args: object) -> Any:
    """None if it raises, or would have to be awaited. Files and cursors come from any library."""
    try:
        answer = question(*args)
    except Exception:
        return None
    return answer.close() if type(answer) is CoroutineType else answer


def _get(file: Any, name: str) -> Any:
    return _ask(getattr, file, name, None)


def _says(file: Any, question: str, otherwise: bool) -> bool:
    method = _get(file, question)
    return otherwise if method is None else bool(_ask(method))


def _is_writable(file: Any) -> bool:
    return _says(file, "writable", hasattr(file, "write"))


def _position(file: Any) -> int | None:
    """None for a pipe, a closed file, or text that is being iterated."""
    position = _ask(_get(file, "tell"))
    return position if isinstance(position, int) else None


def _innermost(file: Any) -> Any:
    """Where a spooled, text or compressed file keeps its bytes."""
    for name in "_file", "file", "buffer", "fileobj":
        if (inner := _get(file, name)) is not None and isinstance(inner, io.IOBase):
            file = inner
    return file


def _contents(file: Any, position: int) -> _Contents | None:
    """Enough to tell later whether the file has been written. It is not moved, since another thread may be using it."""
    file, first = _innermost(file), max(0, position - _SAMPLE)
    with contextlib.suppress(Exception):
        if isinstance(file, io.BytesIO | io.StringIO):
            return _Contents(len(whole := file.getvalue()), whole[first : first + 2 * _SAMPLE], None)
        file.flush()
        status = os.fstat(number := file.fileno())
        sample = _ask(lambda: os.pread(number, 2 * _SAMPLE, first))
        is_whole = sample is not None and len(sample) == status.st_size
        return _Contents(status.st_size, sample, None if is_whole else status.st_mtime_ns)
    return None


def _is_a_log(file: Any, late: bool) -> bool:
    """Whether it is a standard output, or is open to append and has nothing left to read."""
    if not _is_writable(file):
        return False
    inner = _innermost(file)
    if any(file is each or inner is _get(each, "buffer") for each in (sys.stdout, sys.stderr)):
        return True
    if _get(inner, "name") in ("<stdout>", "<stderr>", "/dev/stdout", "/dev/stderr", 1, 2, os.devnull):
        return True
    if "a" not in str(_get(inner, "mode") or ""):
        return False
    if not _says(file, "readable", True):
        return True
    position, contents = _position(file), _contents(file, 0)
    return not late and position is not None and contents is not None and position >= contents.size
