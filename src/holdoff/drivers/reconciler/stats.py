"""How a reconciler's unfinished keys stood when each was last looked at, for the gauges."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from holdoff import telemetry
from holdoff.core.failure import Failure
from holdoff.core.policy import Policy
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records
from holdoff.drivers.reconciler.claims import ElsewhereError
from holdoff.drivers.reconciler.ports import Reconciled

_GRACE = 600.0  # seconds by which a look may be late


class _Seen(NamedTuple):
    policy: str
    phase: str
    failing_since: float | None
    recovers_at: float | None
    nearness: float
    stale_at: float  # another replica may have taken the key over, and this one would alert on it for ever
    held_by: str | None = None
    obstacle: Failure | None = None


class KeyStats:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._keys: dict[str, _Seen] = {}
        self._prune_at_size = 1024
        telemetry.watch_keys(self)

    def note(self, key: str, policy: Policy | None, state: State, result: Reconciled) -> None:
        if result.requeue_after is None:
            return self.forget(key)
        now, known = self._now(), self._keys.get(key)
        name = policy.name if policy else known.policy if known else (state.history and state.history.policy) or ""
        self._keys[key] = _Seen(
            name,
            result.phase,
            records.failing_since(state, now),
            state.progress and state.progress[1] + records.RECOVERED_AFTER,
            records.nearness(state, policy, now) if policy else 0.0,
            now + result.requeue_after + _GRACE,
            result.held_by,
            result.obstacle,
        )
        if len(self._keys) >= self._prune_at_size:
            self._keys = {key: seen for key, seen in self._keys.items() if now < seen.stale_at}
            self._prune_at_size = max(1024, 2 * len(self._keys))
        return None

    def note_error(self, key: str, error: Exception) -> None:
        """Note that a look at a key failed. It keeps its figures, since the controller's trouble does not mend it."""
        known = self._keys.get(key) or _Seen("", "", None, None, 0.0, 0.0)
        if isinstance(error, ElsewhereError):  # whose owner reports how it stands
            self._keys[key] = _Seen(known.policy, "elsewhere", None, None, 0.0, self._now() + _GRACE)
            return
        is_damaged = isinstance(error, StateError)
        stale_at = float("inf") if is_damaged else self._now() + _GRACE
        self._keys[key] = known._replace(phase="damaged" if is_damaged else "unknown", stale_at=stale_at, held_by=None)

    def forget(self, key: str) -> None:
        self._keys.pop(key, None)

    def obstacles(self) -> Iterator[tuple[str, str, str]]:
        now = self._now()
        for seen in self._keys.copy().values():
            if seen.obstacle and now < seen.stale_at:
                yield seen.policy, seen.obstacle.code, seen.obstacle.place

    def standings(self) -> Iterator[tuple[str, str, float, float, str | None]]:
        now = self._now()
        for seen in self._keys.copy().values():
            if now < seen.stale_at:
                since = None if seen.recovers_at is not None and now >= seen.recovers_at else seen.failing_since
                failing_for = 0.0 if since is None else max(0.0, now - since)
                yield seen.policy, seen.phase, failing_for, seen.nearness, seen.held_by
