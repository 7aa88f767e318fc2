"""aiolimiter's `AsyncLimiter`, made to fit the protocol."""

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any, ClassVar

import attrs

from holdoff import loops
from holdoff.core.gate import AsyncLimiter
from holdoff.gates.line import Line, is_retry
from holdoff.gates.protocol import Answer, Gate, Permit, Request, Wait, lock_of

_TOKEN = Permit()  # aiolimiter takes none back
_TURNS_TO_CLAIM = 8  # of the event loop. A woken call needs three, and a queue's item four if a worker is free.


@attrs.define(eq=False)
class AsyncLimiterGate(Gate):
    """A request waits in aiolimiter's own line, among the limiter's other users.

    Its `acquire()` is stepped from here. A request must take its token as soon as its turn comes, or the next user
    would. If it does not start straight away, the token is dropped, so that late starters cannot bunch.
    """

    role: ClassVar[str] = "limiter"

    limiter: AsyncLimiter

    _acquiring: "dict[Request, tuple[Coroutine[Any, Any, None], asyncio.Future[Any]]]" = attrs.field(
        init=False, factory=dict
    )
    _taken: set[Request] = attrs.field(init=False, factory=set)
    _pollers: Line = attrs.field(init=False, factory=Line)

    def admit(self, request: Request, now: float) -> Answer:
        loops.need_asyncio("an AsyncLimiter", 'use a TokenBucket (backend = "holdoff")')
        if not (request.queues or self.limiter.has_capacity()):
            self._pollers.drop_absent(now)
            place, interval = self._pollers.join(request, 1.0, now), self.limiter.time_period / self.limiter.max_rate
            return self._pollers.come_back(place, (self._pollers.ahead_of(place) + 1) * interval, now)
        if request in self._taken or (request not in self._acquiring and self._step(request, self.limiter.acquire())):
            self.withdraw(request, now)
            return _TOKEN
        return Wait(scope=is_retry(request))

    def withdraw(self, request: Request, now: float) -> None:
        self._pollers.leave(request)
        self._taken.discard(request)
        if request in self._acquiring:
            acquiring, turn = self._acquiring.pop(request)
            acquiring.close()
            if not turn.get_loop().is_closed():
                turn.cancel()

    def _step(self, request: Request, acquiring: Coroutine[Any, Any, None]) -> bool:
        """True if it has taken a token. Otherwise it waits for its next turn."""
        try:
            turn = acquiring.send(None)
        except StopIteration:
            return True
        self._acquiring[request] = acquiring, turn
        turn.add_done_callback(lambda _: lock_of(self).run(functools.partial(self._turn_came, request), turn))
        return False

    def _turn_came(self, request: Request, turn: "asyncio.Future[Any]") -> None:
        if request in self._acquiring and self._acquiring[request][1] is turn:
            acquiring, _ = self._acquiring.pop(request)
            try:
                if not self._step(request, acquiring):
                    return
                self._taken.add(request)
                self._drop_unclaimed(request, _TURNS_TO_CLAIM)
            except (Exception, asyncio.CancelledError):  # it asks afresh, and meets any lasting fault itself
                pass
            request.wake()

    def _drop_unclaimed(self, request: Request, turns: int) -> None:
        if turns and request in self._taken:
            asyncio.get_running_loop().call_soon(self._drop_unclaimed, request, turns - 1)
        else:
            self._taken.discard(request)
