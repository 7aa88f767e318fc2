"""The order in which requests get a limiter's tokens.

First attempts are served in the order in which they came, and so are retries. While both wait, retries get one token
in five. So a backlog of either sort slows the other by a known factor, however long that backlog is.
"""

from collections import OrderedDict

import attrs

from holdoff.gates.protocol import Request, Wait

ABSENT_SECONDS = 1.0  # overdue, after which a request is no longer waited for
FIRSTS_PER_RETRY = 4  # in tokens. New work goes faster, since it is likelier to succeed.
ROUNDING = 1e-9  # of a token: ten tenths make a whole one


def is_retry(request: Request) -> bool:
    """Also the `scope` of a limiter's `Wait`, so that a queue keeps some of each sort in the line."""
    return request.attempt > 1


@attrs.define(eq=False)
class Place:
    request: Request
    tokens: float
    is_retry: bool
    position: float  # the tokens that all who joined before it wanted
    position_in_sort: float  # the same, for those of its own sort
    due: float = 0.0  # when it was told to come back
    yields: float = 0.0  # what the other sort would have been served by then, in all


class _Arrivals(OrderedDict[Request, Place]):
    """Requests in the order in which they came."""

    __slots__ = ("joined", "served", "wanted")

    def __init__(self) -> None:
        self.wanted = 0.0  # tokens, by all who are here
        self.joined = 0.0  # tokens, by all who have come since it was last empty
        self.served = 0.0  # tokens, ever

    def add(self, place: Place) -> None:
        self[place.request] = place
        self.joined += place.tokens
        self.wanted += place.tokens

    def discard(self, request: Request) -> None:
        if (place := self.pop(request, None)) is not None:
            self.wanted -= place.tokens
        if not self:
            self.wanted = self.joined = 0.0


class Line(_Arrivals):
    """Requests that want tokens.

    Each is told when its turn should be, and keeps its own time. So none depends on another thread or loop, which may
    be stalled, or be the very one that is waiting.
    """

    __slots__ = ("_firsts", "_fixed", "_owed", "_retries")

    def __init__(self) -> None:
        super().__init__()
        self._firsts, self._retries = _Arrivals(), _Arrivals()
        self._owed = 0.0  # tokens, to the retries that are waiting
        self._fixed: set[Request] = set()

    def first(self) -> Place | None:
        if self._retries and self._firsts and not self._fixed:
            retry = next(iter(self._retries.values()))
            return retry if self._owed >= retry.tokens - ROUNDING else next(iter(self._firsts.values()))
        return next(iter(self.values())) if self else None

    def join(self, request: Request, tokens: float = 1.0) -> Place:
        if (place := self.get(request)) is None:
            sort = self._retries if is_retry(request) else self._firsts
            self.add(place := Place(request, tokens, sort is self._retries, self.joined, sort.joined))
            sort.add(place)
        return place

    def join_for(self, request: Request, tokens: float, due: float) -> None:
        """Join last, for a time that cannot be changed. Until it has left, nobody overtakes anybody."""
        self.join(request, tokens).due = due
        self._fixed.add(request)

    def leave(self, request: Request) -> None:
        (self._retries if is_retry(request) else self._firsts).discard(request)
        self.discard(request)
        self._fixed.discard(request)
        if not self._retries:
            self._owed = 0.0

    def serve(self, request: Request, tokens: float = 1.0) -> None:
        """A request has got its tokens, with or without a place."""
        if is_retry(request):
            self._retries.served += tokens
            self._owed = max(0.0, self._owed - tokens)
        else:
            self._firsts.served += tokens
            self._owed += 0.0 if self._fixed else tokens / FIRSTS_PER_RETRY
        self.leave(request)

    def ahead_of(self, place: Place) -> float:
        """The tokens wanted ahead of a place. Some who have left may be counted, until it is first."""
        if self._retries and self._firsts and not self._fixed:
            own, other = self._ahead_by_sort(place)
            return own + other
        return _between(next(iter(self.values())).position, place.position, self.wanted - place.tokens)

    def come_back(self, place: Place, seconds: float, now: float) -> Wait:
        seconds = max(seconds, 1e-6)  # so that even virtual time moves
        place.due, place.yields = now + seconds, self._yields(place)
        return Wait(seconds, in_line=True, scope=place.is_retry)

    def is_due(self, place: Place, now: float) -> bool:
        """Whether the time that it was told has come, and still holds."""
        return place.due <= now + 1e-6 and not self.is_overtaken(place)

    def is_overtaken(self, place: Place) -> bool:
        """Whether more of the other sort go ahead of it than when it was told its time."""
        return self._yields(place) > place.yields + 1e-6 and place is not self.first()

    def drop_absent(self, now: float) -> None:
        """Forget those at the front who are long overdue. If they do come back, they join again."""
        while (first := self.first()) is not None and first.due < now - ABSENT_SECONDS:
            self.leave(first.request)

    def _yields(self, place: Place) -> float:
        served = (self._firsts if place.is_retry else self._retries).served
        return served + self._ahead_by_sort(place)[1] if self._retries and self._firsts and not self._fixed else served

    def _ahead_by_sort(self, place: Place) -> tuple[float, float]:
        """The tokens that go before a place to its own sort, and to the other."""
        sort = self._retries if place.is_retry else self._firsts
        own = _between(next(iter(sort.values())).position_in_sort, place.position_in_sort, sort.wanted - place.tokens)
        if place.is_retry:
            return own, min(max(0.0, own + place.tokens - self._owed) * FIRSTS_PER_RETRY, self._firsts.wanted)
        earned, each = self._owed + own / FIRSTS_PER_RETRY + ROUNDING, next(iter(self._retries.values())).tokens
        return own, min(earned - earned % each if each else earned, self._retries.wanted)


def _between(front: float, position: float, most: float) -> float:
    return max(0.0, min(position - front, most))
