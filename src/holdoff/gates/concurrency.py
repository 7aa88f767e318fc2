"""A limit on the attempts in flight, overall or for each group."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import ClassVar, Self

import attrs

from holdoff.core import values
from holdoff.core.gate import Gate

Grant = Callable[[], object]  # tells a waiter, from any thread, that it now holds a slot


@attrs.define
class _Group:
    holders: set[object] = attrs.Factory(set)
    waiters: OrderedDict[object, Grant] = attrs.Factory(OrderedDict)  # only while the group is full


@attrs.define(eq=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class ConcurrencyLimit(Gate):
    """At most `limit` attempts at once. With `per_group`, that many for each `group=` given to the driver."""

    role: ClassVar[str] = "concurrency"

    limit: int = attrs.field(converter=values.positive_count, metadata={"doc": "Attempts in flight at once."})
    per_group: bool = attrs.field(
        default=False, converter=values.flag, metadata={"doc": "Count each group apart, not all together."}
    )

    _lock: threading.Lock = attrs.field(init=False, repr=False, factory=threading.Lock)
    _groups: dict[Hashable, _Group] = attrs.field(init=False, repr=False, factory=dict)  # none is idle

    def _enter(self, group: Hashable, holder: object, grant: Grant | None = None, *, force: bool = False) -> bool:
        """Take a slot if one is free, or by force. Otherwise, with `grant`, join the line for one."""
        with self._lock:
            slots = self._groups.get(group) or self._groups.setdefault(group, _Group())
            if force or len(slots.holders) < self.limit or holder in slots.holders:
                slots.holders.add(holder)
                return True
            if grant:
                slots.waiters[holder] = grant
            return False

    def _is_full(self, group: Hashable) -> bool:
        slots = self._groups.get(group)
        return slots is not None and len(slots.holders) >= self.limit

    def _leave(self, group: Hashable, holder: object) -> None:
        """Give up a slot or a place in line. Safe to repeat."""
        leaving = [holder]
        while leaving:
            with self._lock:
                if (slots := self._groups.get(group)) is None:
                    return
                slots.waiters.pop(leaving[-1], None)
                slots.holders.discard(leaving.pop())
                granted = []
                while slots.waiters and len(slots.holders) < self.limit:
                    granted.append(slots.waiters.popitem(last=False))
                    slots.holders.add(granted[-1][0])
                if not slots.holders:
                    del self._groups[group]
            for waiter, grant in granted:
                try:
                    grant()
                except RuntimeError:  # its loop has closed
                    leaving.append(waiter)

    def _retune(self, other: Self) -> None:
        Gate._retune(self, other)
        for group in list(self._groups):
            self._leave(group, None)  # a higher limit lets waiters in
