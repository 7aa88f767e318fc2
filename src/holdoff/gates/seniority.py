"""One order of arrival for every line, so that a request which waits at several gates is as senior at each."""

import heapq
import itertools
from typing import Generic, TypeVar

from holdoff.gates.protocol import Request

T = TypeVar("T")

_tickets = itertools.count(1)


def ticket_of(request: Request) -> int:
    """Given when it first waits. Lower is older."""
    if not request.ticket:
        request.ticket = next(_tickets)
    return request.ticket


class ByTicket(dict[int, T], Generic[T]):
    """Waiters by their tickets. Any may be popped, as from a plain dict."""

    __slots__ = ("_heap",)

    def __init__(self) -> None:
        self._heap: list[int] = []  # also holds some who have left

    def add(self, ticket: int, waiter: T) -> None:
        if len(self._heap) > 2 * len(self) + 16:
            self._heap = sorted(self)
        heapq.heappush(self._heap, ticket)
        self[ticket] = waiter

    def oldest(self) -> T:
        heap = self._heap
        while heap[0] not in self:
            heapq.heappop(heap)
        return self[heap[0]]
