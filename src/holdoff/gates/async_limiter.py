"""aiolimiter's `AsyncLimiter`, made to fit the protocol."""

import asyncio
from collections.abc import Coroutine
from typing import Any, ClassVar

import attrs

from holdoff.core.gate import AsyncLimiter
from holdoff.gates.line import Line
from holdoff.gates.protocol import Answer, Gate, Permit, Request, Wait

_TOKEN = Permit()  # aiolimiter takes none back


@attrs.define(eq=False)
class AsyncLimiterGate(Gate):
    """A request waits in aiolimiter's own line, among the limiter's other users.

    Its `acquire()` is stepped from here, not run as a task, so that the token is taken only as the attempt starts.
    """

    role: ClassVar[str] = "limiter"

    limiter: AsyncLimiter

    _acquiring: "dict[Request, tuple[Coroutine[Any, Any, None], asyncio.Future[Any]]]" = attrs.field(
        init=False, factory=dict
    )
    _pollers: Line = attrs.field(init=False, factory=Line)

    def admit(self, request: Request, now: float) -> Answer:
        if not (request.queues or self.limiter.has_capacity()):
            self._pollers.drop_absent(now)
            place, interval = self._pollers.join(request), self.limiter.time_period / self.limiter.max_rate
            return self._pollers.come_back(place, (self._pollers.ahead_of(place) + 1) * interval, now)
        acquiring, turn = self._acquiring.get(request) or (self.limiter.acquire(), None)
        if turn is None or turn.done():
            try:
                turn = acquiring.send(None)
            except StopIteration:
                self.withdraw(request, now)
                return _TOKEN
            self._acquiring[request] = acquiring, turn
            turn.add_done_callback(lambda _: request.wake())
        return Wait(scope=None)

    def withdraw(self, request: Request, now: float) -> None:
        self._pollers.leave(request)
        if request in self._acquiring:
            acquiring, turn = self._acquiring.pop(request)
            acquiring.close()
            if not turn.get_loop().is_closed():
                turn.cancel()
