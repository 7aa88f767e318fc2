"""A reconciler's gates. Nothing here waits, and none of it matters after a restart."""

from collections.abc import Callable, Hashable

from holdoff import clock, telemetry
from holdoff.core.policy import Policy
from holdoff.drivers.passage import Passage
from holdoff.gates.budget import ASK_AGAIN_SECONDS


class LaunchGates:
    def __init__(self, group: Callable[[str], Hashable] | None, poll: float) -> None:
        self._group_of, self._poll = group, poll
        self._live: dict[str, Passage] = {}  # attempts that hold a slot or the breaker's ticket
        self._paid: set[str] = set()  # retries that the budget has allowed, and that now want a token
        # Keys that want a token are told to come back one token apart, or all would ask for every one.
        self._turns: dict[str, tuple[float, float]] = {}  # when it first asked, and when its turn is
        self._last_turn = 0.0

    async def admit(self, policy: Policy, key: str, *, is_retry: bool) -> float:
        """0 if the key may launch now. Otherwise how long to wait, holding nothing."""
        if not policy.gates:
            return 0.0
        passage = self._passage(policy, key)
        try:
            wait = await self._ask(passage, key, is_retry)
        except BaseException:
            passage.leave()
            raise
        if wait:
            passage.leave()
            return wait
        if not is_retry:
            passage.dispatch_first()
        self.forget(key)
        self._live[key] = passage
        return 0.0

    def alive(self, policy: Policy, key: str, *, progress: bool) -> None:
        """An attempt was seen alive. It holds a slot even if an earlier controller launched it."""
        if policy.gates and key not in self._live:
            self.forget(key)
            self._live[key] = self._passage(policy, key)
            self._live[key].claim_slot(force=True)
        if progress and key in self._live:
            self._live[key].progress()

    def ended(self, policy: Policy, key: str, healthy: bool | None) -> None:
        """Give the verdict on an attempt. It keeps a slot until it is gone: it may take a while to stop."""
        if passage := self._live.pop(key, None):
            self.alive(policy, key, progress=False)
            passage.leave(healthy)

    def not_alive(self, key: str) -> None:
        if passage := self._live.pop(key, None):
            passage.leave()

    def forget(self, key: str) -> None:
        self._paid.discard(key)
        self._turns.pop(key, None)
        self.not_alive(key)

    def _passage(self, policy: Policy, key: str) -> Passage:
        return Passage(policy, self._group_of(key) if self._group_of else None)

    async def _ask(self, passage: Passage, key: str, is_retry: bool) -> float:
        if not passage.claim_slot():
            return self._poll
        if passage.breaker and not passage.pass_breaker():
            return passage.breaker._ask_again_in()
        if passage.budget and is_retry and key not in self._paid:
            if not await passage.budget._allow_async(patient=True):
                telemetry.refused(passage.policy, passage.budget._label())
                return max(ASK_AGAIN_SECONDS, self._poll)
            self._paid.add(key)
        if passage.limiter is None:
            return 0.0
        wait, now = await passage.limiter._poll(), clock.current.now()
        asked_at, turn = self._turns.get(key, (now, now))
        if not wait:
            telemetry.limiter_waited(passage.policy, now - asked_at)
            return 0.0
        if turn <= now:
            interval = passage.limiter._interval()
            others = len(self._turns) - (key in self._turns)
            behind_them = min(self._last_turn + interval, now + wait + others * interval)
            turn = self._last_turn = max(now + wait, behind_them)
        self._turns[key] = asked_at, turn
        return max(turn - now, wait)
