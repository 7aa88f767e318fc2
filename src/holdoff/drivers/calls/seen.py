"""What a stream has given so far, so that an item that comes again after a resume is known as a replay."""

from collections import OrderedDict
from collections.abc import Hashable


class Positions:
    """The latest `most` positions. They may be opaque, so a replay is known by having been seen.

    A number is also a replay if it is no higher than one that has been forgotten.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._forgotten: float | None = None

    def add(self, position: Hashable) -> bool:
        """False for a replay."""
        if position in self._seen:
            return False
        if isinstance(position, int | float) and self._forgotten is not None and position <= self._forgotten:
            return False
        self._seen[position] = None
        if len(self._seen) > self._most:
            oldest, _ = self._seen.popitem(last=False)
            if isinstance(oldest, int | float):
                self._forgotten = oldest if self._forgotten is None else max(oldest, self._forgotten)
        return True


class Followers:
    """Items with no position, each known by its identity and by the position that it follows.

    They are counted, since a server may say the same thing twice. An item is new when this connection has sent more
    like it than any earlier one did.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._position: Hashable = None
        self._visit = 0  # rises when a connection starts, or comes to another position
        # By position and identity: the last visit to see one, how many that saw, and the most that any saw.
        self._counts: OrderedDict[Hashable, tuple[int, int, int]] = OrderedDict()

    def start_at(self, position: Hashable) -> None:
        self._position = position
        self._visit += 1

    def move_to(self, position: Hashable) -> None:
        if position != self._position:
            self.start_at(position)

    def add(self, identity: Hashable) -> bool:
        """False for a replay."""
        key = self._position, identity
        visit, count, given = self._counts.get(key, (0, 0, 0))
        count = count + 1 if visit == self._visit else 1
        self._counts[key] = self._visit, count, max(count, given)
        if len(self._counts) > self._most:
            self._counts.popitem(last=False)
        return count > given
