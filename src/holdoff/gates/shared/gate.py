"""What every shared gate has: a server, a key on it, and a link that follows reloads and forks."""

import contextlib
import contextvars
import os
import re
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, Self

import attrs

from holdoff.core import values
from holdoff.core.gate import Gate
from holdoff.gates.shared.address import Address, address

if TYPE_CHECKING:
    from holdoff.gates.shared.link import Link

# It goes up when what a script stores changes, so that two releases never misread each other's keys.
KEY_VERSION = 1

_gates: "weakref.WeakSet[SharedGate]" = weakref.WeakSet()
_only_settings = contextvars.ContextVar("only_settings", default=False)


@contextlib.contextmanager
def only_settings() -> Iterator[None]:
    """For tools that read a gate's settings and never use it. Gates built inside need no redis-py."""
    token = _only_settings.set(True)
    try:
        yield
    finally:
        _only_settings.reset(token)


def key_name(value: str | None) -> str | None:
    if not (value is None or (isinstance(value, str) and re.fullmatch(r"[\w.:/-]{1,200}", value))):
        raise ValueError("must be 1 to 200 letters, digits, '.', ':', '/', '-' and '_'")
    return value


@attrs.define(eq=False, slots=False, kw_only=True, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class SharedGate(Gate):
    _sort: ClassVar[str]  # part of the key, since each sort of gate stores something else
    _script: ClassVar[str]

    url: Address = attrs.field(
        converter=address, metadata={"doc": "The Valkey or Redis server through which processes share the gate."}
    )
    key: str | None = attrs.field(
        default=None,
        converter=key_name,
        metadata={"doc": "Gates with one key on one server share. The default is the gate's name, or its policy's."},
    )
    timeout: float = attrs.field(
        default=0.25,
        converter=values.positive_duration,
        metadata={"doc": "A server that takes longer than this to answer counts as lost."},
    )

    _link: "Link" = attrs.field(init=False, repr=False)
    _lock: threading.Lock = attrs.field(init=False, repr=False, factory=threading.Lock)

    def __attrs_post_init__(self) -> None:
        if not (self.key or self.name):
            raise ValueError(f"a shared {self.role} needs a name= or a key=, by which other processes find it")
        try:
            self._start_afresh()
        except ModuleNotFoundError:
            if not _only_settings.get():
                raise
        else:
            _gates.add(self)

    def _local(self) -> Gate:
        """A new in-process gate that allows what the whole fleet is allowed."""
        raise NotImplementedError

    def _script_settings(self) -> tuple[float, ...]:
        raise NotImplementedError

    def _server_key(self) -> str:
        return f"holdoff:v{KEY_VERSION}:{self._sort}:{self.key or values.fold(self.name)}"

    def _start_afresh(self) -> None:
        """Also in a forked child, which must not use its parent's connection, locks or tokens."""
        self._lock = threading.Lock()
        self._link = self._new_link()

    def _new_link(self) -> "Link":
        from holdoff.gates.shared.link import Link

        link = Link(self._label(), self.url, self.timeout, self._script, self._server_key(), self._script_settings())
        weakref.finalize(self, _close, weakref.ref(link))
        return link

    def _retune(self, other: Self) -> None:
        before = self._link_settings()
        Gate._retune(self, other)
        if self._link_settings() != before:
            old, self._link = self._link, self._new_link()
            old.close()

    def _link_settings(self) -> tuple[object, ...]:
        return self.url, self.timeout, self._server_key(), self._script_settings()


def _close(reference: "weakref.ref[Link]") -> None:
    if link := reference():
        link.close()


def _after_fork() -> None:
    for gate in list(_gates):
        gate._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
