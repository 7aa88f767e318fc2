"""What a limiter owes to requests that have had their turn at it, and now wait for another limiter.

They hold no tokens, so the limiter's other users lose none. But nobody may take tokens that could not be earned again
by the time that an older claim falls due. Or else a request could go to and fro between two busy limiters for ever.
"""

import itertools
from collections import OrderedDict

from holdoff.gates.line import ABSENT_SECONDS, ROUNDING
from holdoff.gates.protocol import Request

_HONOURED = 32  # of the oldest. Each claim gets among them in the end, and a longer look would slow every request.


class Claims(OrderedDict[Request, tuple[float, float]]):
    """Each request's tokens, and when it will be back for them. The oldest is first."""

    def in_the_way(self, request: Request | None, left_over: float, rate: float, now: float) -> tuple[float, float]:
        """The tokens of older claims that `left_over` would not meet in time, and how soon they are due. Or zeros."""
        while self and next(iter(self.values()))[1] < now - ABSENT_SECONDS:
            self.popitem(last=False)
        claimed = 0.0
        for claimant, (tokens, due) in itertools.islice(self.items(), _HONOURED):
            if claimant is request:
                break
            if due >= now - ABSENT_SECONDS:
                claimed, seconds = claimed + tokens, max(0.0, due - now)
                if left_over + seconds * rate < claimed - ROUNDING:
                    return claimed, seconds
        return 0.0, 0.0
