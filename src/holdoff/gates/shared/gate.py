"""What every shared gate has: a server, a key on it, and a link that follows its settings."""

import contextlib
import contextvars
import enum
import re
import urllib.parse
import uuid
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, ClassVar, Self

import attrs

from holdoff import clock
from holdoff.core import values
from holdoff.core.gate import group_of, label
from holdoff.gates.protocol import Gate, Request, Wait, copy_for_group
from holdoff.gates.shared.address import Address, address
from holdoff.gates.shared.sightings import Sightings

if TYPE_CHECKING:
    from holdoff.gates.shared.link import Link

# It goes up when a script stores something that an earlier release would misread.
KEY_VERSION = 1

PENDING = Wait(pending=True)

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


class Question:
    """One round trip to the server, which wakes a request when it ends."""

    sent = answered = False
    reply: float | None = None  # None once answered means that the server is lost
    answered_at = 0.0

    def __init__(self, gate: "SharedGate", request: Request, *arguments: float) -> None:
        self.request, link, key = request, gate._link, gate._server_key
        request.defer(lambda: self._send(link, key, arguments))  # it may have to start a thread

    def _send(self, link: "Link", key: str, arguments: tuple[float, ...]) -> None:
        link.send(key, arguments, self._deliver)
        self.sent = True

    def _deliver(self, reply: float | None) -> None:
        self.reply, self.answered_at, self.answered = reply, clock.current.now(), True
        self.request.wake()


@attrs.define(eq=False, slots=False, kw_only=True, field_transformer=values.settings)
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
    _linked_with: tuple[object, ...] = attrs.field(init=False, repr=False)
    _server_key: str = attrs.field(init=False, repr=False)
    # Outlasts a link, which a reload replaces.
    _seen: Sightings = attrs.field(init=False, repr=False, factory=Sightings)
    # For a group's copy, the gate whose link it uses.
    _whole: "SharedGate | None" = attrs.field(init=False, repr=False, default=None)

    def __attrs_post_init__(self) -> None:
        if not (self.key or self.name):
            raise ValueError(f"a shared {self.role} needs a name= or a key=, by which other processes find it")
        try:
            self._open_link()
        except ModuleNotFoundError:
            if not _only_settings.get():
                raise

    def retuned(self, now: float) -> None:
        super().retuned(now)
        if self._link_settings() != self._linked_with:
            old = self._link
            self._open_link()
            if self._whole is None:
                old.close()

    def for_group(self, group: Hashable) -> Self:
        return copy_for_group(self, group, _whole=self, _seen=self._seen)

    def _share_of(self, limit: float) -> float:
        """This process's part of the fleet's limit, by the traffic that it last had."""
        return limit * self._seen.share(server_key(self))

    def _script_settings(self) -> tuple[float, ...]:
        raise NotImplementedError

    def _link_settings(self) -> tuple[object, ...]:
        return self.url, self.timeout, server_key(self), self._script_settings()

    def _open_link(self) -> None:
        from holdoff.gates.shared.link import Link

        key = server_key(self)
        if self._whole is None:
            settings, wake_all = self._script_settings(), weakref.WeakMethod(self.wake_all)
            self._link = Link(label(self), self.url, self.timeout, self._script, key, settings, self._seen)
            self._link.on_return = lambda: (wake := wake_all()) and wake()  # a small share makes long waits
            weakref.finalize(self, _close, weakref.ref(self._link))
        else:
            self._link = self._whole._link
        self._server_key, self._linked_with = key, self._link_settings()


def tell_server(gate: SharedGate, request: Request, *arguments: float) -> None:
    """Run the gate's script, with no need of its reply."""
    link, key = gate._link, gate._server_key
    request.defer(lambda: link.tell(key, arguments))


def server_key(gate: SharedGate) -> str:
    key = f"holdoff:v{KEY_VERSION}:{gate._sort}:{gate.key or values.fold(gate.name)}"
    return key if (group := group_of(gate)) is None else f"{key}#{_spell(group)}"  # no gate's own key has a `#`


def _spell(group: Hashable) -> str:
    """The same text in every process, which the `repr` of most objects is not."""
    if isinstance(group, enum.Enum):
        return _spell(group.value)
    if isinstance(group, tuple):
        return f"({','.join(map(_spell, group))})"
    if group is None or isinstance(group, str | bytes | int | uuid.UUID):
        text = group if isinstance(group, bytes) else str(group).encode(errors="backslashreplace")
        return urllib.parse.quote(text, safe=":/@")
    raise TypeError(f"a shared gate's group is text, an integer, a UUID or a tuple of them, not {type(group).__name__}")


def _close(reference: "weakref.ref[Link]") -> None:
    if link := reference():
        link.close()
