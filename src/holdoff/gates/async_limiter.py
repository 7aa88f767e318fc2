"""aiolimiter's `AsyncLimiter`, made to fit the protocol."""

import asyncio
import contextlib
from typing import ClassVar

import attrs

from holdoff.core.gate import AsyncLimiter
from holdoff.gates.line import Line
from holdoff.gates.protocol import Answer, Gate, Permit, Request, Wait

_TOKEN = Permit()  # aiolimiter takes none back


@attrs.define(eq=False)
class AsyncLimiterGate(Gate):
    """A request that must wait gets a task that waits in aiolimiter's own line, among the limiter's other users."""

    role: ClassVar[str] = "limiter"

    limiter: AsyncLimiter

    _acquiring: "dict[Request, asyncio.Task[None]]" = attrs.field(init=False, factory=dict)
    _pollers: Line = attrs.field(init=False, factory=Line)

    def admit(self, request: Request, now: float) -> Answer:
        if (task := self._acquiring.get(request)) is not None:
            if not task.done():
                return Wait()
            self._acquiring.pop(request).result()
            return _TOKEN
        if self.limiter.has_capacity():
            with contextlib.suppress(StopIteration):
                self.limiter.acquire().send(None)  # with capacity, it does not suspend
            self._pollers.leave(request)
            return _TOKEN
        if not request.queues:
            self._pollers.drop_absent(now)
            place, interval = self._pollers.join(request), self.limiter.time_period / self.limiter.max_rate
            return self._pollers.come_back(place, (self._pollers.ahead_of(place) + 1) * interval, now)
        task = self._acquiring[request] = asyncio.create_task(self.limiter.acquire())
        task.add_done_callback(lambda _: request.wake())
        return Wait()

    def withdraw(self, request: Request, now: float) -> None:
        self._pollers.leave(request)
        if (task := self._acquiring.pop(request, None)) is not None and not task.get_loop().is_closed():
            task.cancel()
