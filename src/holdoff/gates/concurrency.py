"""A limit on the attempts in flight, overall or for each group."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import ClassVar

import attrs

from holdoff.core import values
from holdoff.gates.protocol import Answer, Gate, Outcome, Permit, Request, Wait


class _Group:
    __slots__ = ("holders", "key", "pollers", "waiters")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.holders: set[Request] = set()
        self.waiters: OrderedDict[Request, None] = OrderedDict()  # only while the group is full
        self.pollers: OrderedDict[Request, None] = OrderedDict()  # no slot is kept for them: they may never return


class _Slots(Permit):
    """A limit's counts, and the permit for every slot.

    A `KeyboardInterrupt` can stop a method anywhere, and `leave` is then called again. So a request is noted before
    it takes anything, and is forgotten last.
    """

    __slots__ = ("group_of", "groups", "limit")
    lasting = True

    def __init__(self, gate: "ConcurrencyLimit") -> None:
        self.limit = gate.limit
        self.groups: dict[Hashable, _Group] = {}  # none is idle
        self.group_of: dict[Request, _Group] = {}

    def take(self, request: Request, key: Hashable) -> Answer:
        group = self.group_of[request] = self.group_of.get(request) or self.groups.get(key) or _Group(key)
        self.groups[group.key] = group
        if len(group.holders) < self.limit or request in group.holders or request.running:
            group.holders.add(request)
            group.waiters.pop(request, None)
            group.pollers.pop(request, None)
            return self
        (group.waiters if request.queues else group.pollers)[request] = None
        return Wait(scope=group.key)

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        self.leave(request)

    def leave(self, request: Request) -> None:
        if (group := self.group_of.get(request)) is not None:
            group.holders.discard(request)
            if group.waiters:
                group.waiters.pop(request, None)
                self.hand_over(group)
            if group.pollers:
                group.pollers.pop(request, None)
                self.tell_a_poller(group)
            if not (group.holders or group.pollers) and self.groups.get(group.key) is group:
                del self.groups[group.key]
            del self.group_of[request]

    def hand_over(self, group: _Group) -> None:
        """Give free slots straight to waiters, so that no newcomer overtakes them."""
        while group.waiters and len(group.holders) < self.limit:
            waiter = next(iter(group.waiters))
            if waiter.wake():
                group.holders.add(waiter)
            else:
                self.group_of.pop(waiter, None)
            del group.waiters[waiter]

    def tell_a_poller(self, group: _Group) -> None:
        if group.pollers and len(group.holders) < self.limit:
            poller = next(iter(group.pollers))
            group.pollers.move_to_end(poller)  # the next free slot is for another
            poller.wake()


@attrs.define(eq=False, field_transformer=values.settings)
class ConcurrencyLimit(Gate):
    """At most `limit` attempts at once. With `per_group`, that many for each `group=` given to the driver."""

    role: ClassVar[str] = "concurrency"

    limit: int = attrs.field(converter=values.positive_count, metadata={"doc": "Attempts in flight at once."})
    per_group: bool = attrs.field(
        default=False, converter=values.flag, metadata={"doc": "Count each group apart, not all together."}
    )

    _slots: _Slots = attrs.field(init=False, repr=False, default=attrs.Factory(_Slots, takes_self=True))

    def admit(self, request: Request, now: float) -> Answer:
        return self._slots.take(request, request.group if self.per_group else None)

    def withdraw(self, request: Request, now: float) -> None:
        self._slots.leave(request)

    def retuned(self, now: float) -> None:
        self._slots.limit = self.limit
        for group in self._slots.groups.values():
            self._slots.hand_over(group)
