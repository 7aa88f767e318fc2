"""The order in which requests get a limiter's tokens."""

from collections import OrderedDict

import attrs

from holdoff.gates.protocol import Request, Wait

_ABSENT_SECONDS = 1.0


@attrs.define(eq=False)
class Place:
    request: Request
    position: float  # the tokens that all who joined before it wanted
    due: float = 0.0  # when it was told to come back


class Line(OrderedDict[Request, Place]):
    """Requests that want tokens, first come first served.

    Each is told when its turn should be, and keeps its own time. So none depends on another thread or loop, which may
    be stalled, or be the very one that is waiting.
    """

    wanted = 0.0  # tokens, by all who are in line
    _joined = 0.0

    def first(self) -> Place | None:
        return next(iter(self.values()), None)

    def join(self, request: Request) -> Place:
        if (place := self.get(request)) is None:
            place = self[request] = Place(request, self._joined)
            self._joined += request.cost
            self.wanted += request.cost
        return place

    def leave(self, request: Request) -> None:
        if self.pop(request, None) is not None:
            self.wanted -= request.cost
        if not self:
            self.wanted = self._joined = 0.0

    def ahead_of(self, place: Place) -> float:
        """The tokens wanted ahead of a place. Some who have left may be counted, until it is first."""
        first = self.first() or place
        return max(0.0, min(place.position - first.position, self.wanted - place.request.cost))

    def come_back(self, place: Place, seconds: float, now: float) -> Wait:
        seconds = max(seconds, 1e-6)  # so that even virtual time moves
        place.due = now + seconds
        return Wait(seconds, in_line=True, scope=None)

    def drop_absent(self, now: float) -> None:
        """Forget those at the front who are long overdue. If they do come back, they join again."""
        while (first := self.first()) is not None and first.due < now - _ABSENT_SECONDS:
            self.leave(first.request)
