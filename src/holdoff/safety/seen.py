"""What a stream has given so far, so that an item that comes again after a reconnect is known as a replay."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from math import inf
from typing import Any


class Seen:
    """Counts items by their position and identity, and remembers the latest `most` of those.

    An item is new when this connection has sent more like it than had been given before. So nothing on a first
    connection is a replay, and a server may say the same thing twice.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self.position: Hashable = None  # of the last new item that had one
        self._reached: Hashable = None  # the last position on this connection, new or not
        self._connection = 0
        # For each key: the last connection that sent it, how often that one did, and how often it has been given.
        self._counts: OrderedDict[Hashable, tuple[int, int, int]] = OrderedDict()
        self._forgotten = -inf  # the highest numeric position that is no longer remembered
        self._is_catching_up = False  # this connection has sent nothing new yet
        self._latest: deque[Any] = deque(maxlen=most)  # likenesses of the items given at `position`
        self._expected: deque[Any] = deque()  # those of them that this connection may begin with

    def connect(self) -> None:
        self._connection += 1
        self._reached, self._expected, self._is_catching_up = self.position, self._latest.copy(), True

    def add_follower(self, identity: Hashable) -> bool:
        """Note an item with no position of its own, which is known by the one that it follows. False for a replay."""
        return self._count(("after", self._reached, identity))

    def add(self, position: Hashable, identity: Hashable) -> bool:
        """Note an item that has a position. False for a replay."""
        self._reached, key = position, ("at", position, identity)
        if self._is_catching_up and key not in self._counts and self._is_forgotten(position):
            return False
        if is_new := self._count(key):
            self.position, self._is_catching_up = position, False
        return is_new

    def add_nameless(self, position: Hashable, item: object) -> bool:
        """As `add`, for an item with no identity.

        A connection that begins at the last position may repeat its items, or go on from among them. Counting cannot
        tell which, so there the items themselves are compared.
        """
        likeness, has_moved = _likeness(item), position != self.position
        if self._expected and not has_moved:
            if _take_out(self._expected, likeness):
                return self.add(position, None)
            key = "at", position, None
            given = self._counts.get(key, (0, 0, 0))[2]
            self._counts[key] = self._connection, given, given
        self._expected.clear()
        if is_new := self.add(position, None):
            if has_moved:
                self._latest.clear()
            self._latest.append(likeness)
        return is_new

    def _count(self, key: Hashable) -> bool:
        connection, sent, given = self._counts.get(key, (0, 0, 0))
        sent = sent + 1 if connection == self._connection else 1
        self._counts[key] = self._connection, sent, max(sent, given)
        if len(self._counts) > self._most:
            oldest: Any = self._counts.popitem(last=False)[0]
            if isinstance(oldest[1], int | float):
                self._forgotten = max(self._forgotten, oldest[1])
        return sent > given

    def _is_forgotten(self, position: Hashable) -> bool:
        return isinstance(position, int | float) and position <= self._forgotten and position != self.position


def _likeness(item: Any) -> object:
    """What is equal when the item comes again. Fields are copied, since the consumer may change them."""
    if item.__class__.__eq__ is object.__eq__:
        item = getattr(item, "__dict__", None)
    return item.copy() if type(item) is dict else item


def _take_out(likenesses: deque[Any], likeness: object) -> bool:
    try:
        index = next((index for index, each in enumerate(likenesses) if each == likeness), None)
    except Exception:  # an array has no plain equality, which leaves only the count to go by
        index = 0
    if index is not None:
        del likenesses[index]
    return index is not None
