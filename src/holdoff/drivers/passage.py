"""One attempt's way through a policy's gates: a slot, then the breaker, then a token."""

import math
import threading
from collections.abc import Hashable

from holdoff import clock, telemetry
from holdoff.core.decision import DONE, Decision
from holdoff.core.failure import first_hint
from holdoff.core.policy import Policy
from holdoff.gates.breaker import CircuitBreaker
from holdoff.gates.budget import Budget
from holdoff.gates.concurrency import ConcurrencyLimit, Grant
from holdoff.gates.limiter import limiter_of


class Passage:
    """What one attempt holds of the gates. `leave` gives all of it back, and is safe to repeat."""

    __slots__ = ("breaker", "budget", "group", "limiter", "policy", "progressed", "slots", "ticket")

    def __init__(self, policy: Policy, group: Hashable = None) -> None:
        gates = policy.gates
        self.policy = policy.name
        self.limiter = limiter_of(policy)
        self.budget: Budget | None = gates.get("budget")
        self.breaker: CircuitBreaker | None = gates.get("breaker")
        self.slots: ConcurrencyLimit | None = gates.get("concurrency")
        self.group = group if self.slots and self.slots.per_group else None
        self.ticket: object = None
        self.progressed = False

    def claim_slot(self, grant: Grant | None = None, *, force: bool = False) -> bool:
        """True if it has a slot now. Otherwise `grant` is called once it has."""
        if self.slots is None or self.slots._enter(self.group, self, grant, force=force):
            return True
        telemetry.refused(self.policy, self.slots._label())
        return False

    def pass_breaker(self) -> bool:
        """Ask again after a wait: the breaker may have opened meanwhile."""
        if self.breaker is not None and not self.breaker._honours(self.ticket):
            self.ticket = self.breaker._enter()
            if self.ticket is None:
                telemetry.refused(self.policy, self.breaker._label())
                return False
        return True

    def might_wait(self) -> bool:
        no_slot = self.slots is not None and self.slots._is_full(self.group)
        return no_slot or (self.limiter is not None and not self.limiter._has_free())

    def enter(self, limit: float = math.inf) -> bool:
        """Block until the attempt may start. False if the breaker refuses it; `TimeoutError` at the time `limit`."""
        if self.slots is not None:
            granted = threading.Event()
            if not (self.claim_slot(granted.set) or granted.wait(_seconds_until(limit))):
                raise TimeoutError
        if not self.pass_breaker():
            return False
        if self.limiter is not None and not self.grab_token():
            began = clock.current.now()
            if not self.limiter._acquire_by(limit):
                raise TimeoutError
            telemetry.limiter_waited(self.policy, clock.current.now() - began)
        return self.pass_breaker()

    async def enter_async(self, limit: float = math.inf) -> bool:
        import asyncio

        if self.slots is not None:
            loop, granted = asyncio.get_running_loop(), asyncio.Event()
            if not self.claim_slot(lambda: loop.call_soon_threadsafe(granted.set)):
                async with asyncio.timeout(_seconds_until(limit)):
                    await granted.wait()
        if not self.pass_breaker():
            return False
        if not self.grab_token():
            async with asyncio.timeout(_seconds_until(limit)):
                await self.wait_for_token()
        return self.pass_breaker()

    def grab_token(self) -> bool:
        """True unless the attempt has to wait for a token."""
        if self.limiter is not None:
            if not self.limiter._grab():
                return False
            telemetry.limiter_waited(self.policy, 0.0)
        return True

    async def wait_for_token(self) -> None:
        assert self.limiter is not None
        began = clock.current.now()
        await self.limiter.acquire()
        telemetry.limiter_waited(self.policy, clock.current.now() - began)

    def dispatch_first(self) -> None:
        """The attempt is going out, and is not a retry."""
        if self.budget is not None:
            self.budget._requested()

    def progress(self) -> None:
        """The service works, however the attempt ends. A probe may go on for hours, so it reports at once."""
        self.progressed = True
        if self.breaker is not None and self.ticket is not None and self.breaker.state != "closed":
            self.breaker._leave(self.ticket, True)
            self.ticket = None

    def leave_after(self, decision: Decision) -> None:
        self.leave(True if self.progressed else health(decision))

    def leave(self, healthy: bool | None = None) -> None:
        """`healthy` is what the attempt showed about the service, if anything."""
        if self.budget is not None and healthy is not None:
            self.budget._answered(healthy)
        if self.breaker is not None and self.ticket is not None:
            self.breaker._leave(self.ticket, healthy)
            self.ticket = None
        if self.slots is not None:
            self.slots._leave(self.group, self)


def _seconds_until(limit: float) -> float | None:
    seconds = limit - clock.current.now()
    return None if seconds > threading.TIMEOUT_MAX else max(0.0, seconds)


def health(decision: Decision) -> bool | None:
    """What the decision on an attempt says about the service. A fatal failure is the caller's fault."""
    if decision.action is DONE:
        return True
    if decision.failure is None or decision.rule == "aborted":
        return None
    return None if decision.kind == "fatal" and not first_hint(decision.failure).no_retry else False
