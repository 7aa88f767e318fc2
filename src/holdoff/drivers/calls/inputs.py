"""Finding the files and one-shot iterators among a call's arguments, which a retry must get as the first attempt did.

They are looked for before the first attempt, since only then can a file say where it started.
"""

import functools
import inspect
import io
import itertools
import sys
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from holdoff.core.pattern import class_names

if TYPE_CHECKING:
    from holdoff.drivers.calls.rewinding import Input

Named = Callable[[], Iterable[tuple[str, Any]]]  # the arguments with their parameters' names, which are slow to find

# Classes that neither are nor hold an input. It grows as they are met, so most calls pay one look-up for an argument.
PLAIN: set[type] = {str, bytes, int, float, bool, type(None), itertools.count, itertools.cycle}
_MOST_PLAIN = 4096
_GLANCE = 20  # so many containers, and entries of each, are searched for a call that may well succeed

# By the dotted name of a base class, the attributes where it keeps a file or a body.
_CARRIERS = {
    "aiofiles.base.AsyncBase": "_file",
    "aiohttp.formdata.FormData": "_fields",
    "anyio.AsyncFile": "wrapped",
    "anyio._core._fileio.AsyncFile": "wrapped",
    "httpx.Request": "stream",
    "httpx._content.AsyncIteratorByteStream": "_stream",
    "httpx._content.IteratorByteStream": "_stream",
    "httpx2.Request": "stream",
    "httpx2._content.AsyncIteratorByteStream": "_stream",
    "httpx2._content.IteratorByteStream": "_stream",
    "requests.models.PreparedRequest": "body",
    "requests.models.Request": "data files",
    "starlette.datastructures.UploadFile": "file",
    "tempfile._TemporaryFileWrapper": "file",
    "urllib.request.Request": "data",
    "werkzeug.datastructures.file_storage.FileStorage": "stream",
}
_SIZES = {"size", "n", "amt", "amount", "length", "nbytes", "num_bytes"}  # what the `read` of a body calls its argument


# Parameters that take a body. An iterator elsewhere may be meant to move on, as one of hosts or of pages is.
_BODIES = frozenset({"body", "chunks", "content", "data", "file", "files", "parts", "payload", "request_iterator"})


class _Sort(NamedTuple):
    is_file: bool = False
    is_body: bool = False  # whatever its parameter is called
    entries: Callable[[Any], Iterable[Any]] | None = None  # of a container


class Inputs:
    """The files and iterators among one call's arguments. It is entered for as long as the call lasts."""

    def __init__(self, function: object, noted: "list[Input]", unsearched: list[Any], named: Named) -> None:
        self._function, self._noted, self._unsearched, self._named = function, noted, unsearched, named

    def __enter__(self) -> Self:
        for each in self._noted:
            each.take(self._function)
        return self

    def __exit__(self, *error: object) -> None:
        for each in self._noted:
            each.let_go()

    def rewind(self, last: object) -> str | None:
        """A run's veto: make ready for a retry, or name the rule by which to give up."""
        if self._unsearched:
            self._noted = _note(_search(self._unsearched, sys.maxsize)[0], self._named, late=True)
            self._unsearched = []
        return None if all(each.rewind() for each in self._noted) else "body_consumed"


def find(function: object, arguments: list[Any], named: Named) -> Inputs | None:
    """The inputs among a call's arguments, or None if a retry needs no care."""
    for value in arguments:
        if type(value) not in PLAIN and not _is_flat(value):
            break
    else:
        return None
    found, is_all = _search(arguments, _GLANCE)
    if not found:
        return None if is_all else Inputs(function, [], arguments, named)
    noted = _note(found if is_all else _search(arguments, sys.maxsize)[0], named, late=False)
    return Inputs(function, noted, [], named) if noted else None


def holds_any(arguments: list[Any]) -> bool:
    """Whether there is a file or an iterator among them, which two sends could not use at once."""
    return bool(_search(arguments, sys.maxsize)[0])


def by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
    while isinstance(function, functools.partial):
        function, args, kwargs = function.func, (*function.args, *args), function.keywords | kwargs
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # a built-in may have none
        names = []
    return [*itertools.zip_longest(names[: len(args)], args, fillvalue=""), *kwargs.items()]


def _is_flat(value: Any) -> bool:
    """Whether it is a small container of plain values, as headers are. That is quicker to tell than a search."""
    cls = type(value)
    if (cls is dict or cls is list or cls is tuple) and len(value) < _GLANCE:
        return PLAIN.issuperset(map(type, value.values() if cls is dict else value))
    return False


def _note(found: list[tuple[Any, _Sort]], named: Named, late: bool) -> "list[Input]":
    from holdoff.drivers.calls.rewinding import note_file, note_iterator  # most programs never need it

    noted = [note_file(value, late) for value, sort in found if sort.is_file]
    if iterators := [(value, sort) for value, sort in found if not sort.is_file]:
        holders = [value for name, value in named() if name.lower() in _BODIES or _is_carrier(value)]
        bodies = {id(value) for value, _ in _search(holders, sys.maxsize)[0]}
        noted += [note_iterator(value, late, sort.is_body or id(value) in bodies) for value, sort in iterators]
    return [each for each in noted if each is not None]


def _is_carrier(value: object) -> bool:
    return not _CARRIERS.keys().isdisjoint(class_names(type(value)))


def _search(arguments: list[Any], most: int) -> tuple[list[tuple[Any, _Sort]], bool]:
    """Each input, with its sort. And whether those are all, with `most` as the limit of the search."""
    unseen, met, found, is_all = arguments.copy(), set(), [], True
    while unseen:
        value = unseen.pop()
        cls: Any = type(value)
        if cls in PLAIN or id(value) in met or (sort := _sort_of(cls)) is None:
            continue
        met.add(id(value))
        if sort.entries is None:
            found.append((value, sort))
        elif len(met) > most:
            is_all = False
        else:
            before = len(unseen)
            unseen += itertools.islice(sort.entries(value), most)
            is_all &= len(unseen) - before < most
    return found, is_all


@functools.lru_cache(maxsize=1024)
def _sort_of(cls: Any) -> _Sort | None:
    """What sort of input or container a class is, if any.

    Only the class is asked, since a proxy or a mock has every attribute.
    """
    for container, entries in (dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__):
        if issubclass(cls, container):
            return _Sort(entries=entries)
    for name in class_names(cls):
        if name in _CARRIERS:
            return _Sort(entries=functools.partial(_carried, _CARRIERS[name].split()))
    if issubclass(cls, io.IOBase) or all(map(_is_plain_method, _members(cls, "read", "seek", "tell"))):
        return _Sort(is_file=True)
    if _reads_a_size(*_members(cls, "read")):
        return _Sort(is_body=True)
    if any(_members(cls, "__next__", "__anext__")):
        return _Sort()
    if len(PLAIN) < _MOST_PLAIN:
        PLAIN.add(cls)
    return None


def _carried(attributes: list[str], carrier: object) -> list[Any]:
    return [getattr(carrier, attribute, None) for attribute in attributes]


def _members(cls: type, *names: str) -> list[Any]:
    return [inspect.getattr_static(cls, name, None) for name in names]


def _is_plain_method(member: object) -> bool:
    return member is not None and not inspect.iscoroutinefunction(member)


def _reads_a_size(read: object) -> bool:
    """Tells a body from a client whose `read` takes a key or a path."""
    return isinstance(read, types.FunctionType) and not _SIZES.isdisjoint(read.__code__.co_varnames[1:2])
