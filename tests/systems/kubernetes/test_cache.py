"""A watch on a busy server. No server is needed."""

import asyncio

import pytest

from holdoff import Failure
from holdoff.adapters.kubernetes.api import ApiError
from holdoff.adapters.kubernetes.cache import Cache

BUSY = ApiError(Failure("http:429", retry_after=8))


class Server:
    """Raises `errors` from its next calls, and then keeps a watch open."""

    def __init__(self, clock, errors):
        self.calls, self._clock, self._start, self._errors = [], clock, clock.now(), list(errors)

    async def listing(self, path):
        self._answer("list")
        return [], "7"

    async def watch(self, path, version):
        self._answer(f"watch from {version}")
        yield await asyncio.Future()

    def _answer(self, call):
        self.calls.append((call, round(self._clock.now() - self._start)))
        if self._errors and (error := self._errors.pop(0)):
            raise error


@pytest.mark.parametrize(
    ("errors", "calls"),
    [
        ([None, BUSY, BUSY], [("list", 0), *(("watch from 7", at) for at in (0, 8, 16))]),
        ([BUSY], [("list", 0), ("list", 8), ("watch from 7", 8)]),
        (
            [None, *[BUSY] * 5],
            [("list", 0), *(("watch from 7", at) for at in range(0, 40, 8)), ("list", 40), ("watch from 7", 40)],
        ),
        ([None, ApiError(Failure("http:410"))], [("list", 0), ("watch from 7", 0)] * 2),
    ],
)
def test_a_throttled_watch_waits_as_it_is_told_and_resumes_until_its_copy_is_too_old(clock, errors, calls):
    server = Server(clock, errors)
    following = Cache(server, lambda body: ("", "")).follow("/pods", None, print, lambda: None)
    with pytest.raises(TimeoutError):
        clock.run(asyncio.wait_for(following, 100))
    assert server.calls == calls
