"""One attempt's way through a policy's gates. This is the only place that knows their order.

The gates are asked in turn, until one holds the attempt back. What the earlier ones gave is then released unused, and
they are asked again after the wait. So an attempt starts only at an instant when all of its gates allow it. Only a
lasting permit, such as a slot, is kept, and only while the attempt has a place in a gate's line.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from math import inf, isnan

from holdoff.core.failure import Failure, first_hint
from holdoff.core.gate import label
from holdoff.core.masking import described
from holdoff.core.policy import Policy, plan_of
from holdoff.engine.host import Host
from holdoff.gates.groups import front_of
from holdoff.gates.protocol import Gate, Outcome, Permit, Refusal, Request, Wait, share_lock, watchers_of
from holdoff.locks import Lock

# Gates with other roles come before these. The limiter is last, so that a token is spent as the attempt starts.
ORDER = ("concurrency", "breaker", "budget", "limiter")
_COUNTING_STARTS = ("breaker", "budget", "limiter")  # they have nothing to count for an attempt that is already running

SUCCESS, _CANCELLED = Outcome(True, "success"), Outcome(None)


def in_order(policy: Policy) -> tuple[Gate, ...]:
    return (plan_of(policy).gates or _arrange(policy))[0]


def _arrange(policy: Policy) -> tuple[tuple[Gate, ...], Lock]:
    """A policy's gates in order, and their lock. They are given one, so that an attempt passes them in one instant."""
    gates = [gate if isinstance(gate, Gate) else _adapted(gate) for gate in policy.gates.values()]
    gates.sort(key=lambda gate: (ORDER.index(gate.role) if gate.role in ORDER else -1, _lateness(gate), label(gate)))
    arranged = plan_of(policy).gates = tuple(gates), share_lock(gates)
    return arranged


def _lateness(gate: Gate) -> tuple[bool, bool]:
    """A sort key that puts last the limiters that are on a server, or have no `expect`.

    The last limiter never has to give a token back.
    """
    if gate.role != "limiter":
        return False, False
    return type(gate).simulated is not Gate.simulated, type(gate).expect is Gate.expect


def counts_running(policy: Policy) -> list[Gate]:
    """The gates that are told of an attempt that is found already running."""
    return [gate for gate in in_order(policy) if gate.role not in _COUNTING_STARTS]


class Admission(Request):
    """What one attempt holds of the gates. `release` and `cancel` give all of it back, and are safe to repeat.

    A `KeyboardInterrupt` can come between any two calls. So a gate is noted before it is asked, and a permit is
    forgotten only after its release: whatever was under way, a `cancel` finishes it.
    """

    _gates: tuple[Gate, ...]
    progressed = False
    _pays_late = _has_yielded = False
    _expected_at: tuple[Gate, ...] = ()  # the limiters that it has passed, while it waits for another

    def __init__(
        self, policy: Policy, host: Host, key: Hashable = None, group: Hashable = None, attempt: int = 1
    ) -> None:
        self.policy, self._host = policy, host
        self.key, self.group, self.attempt = key, group, attempt
        self._gates, self.lock = plan_of(policy).gates or _arrange(policy)
        self.unweighted = 1.0
        self.gate: Gate | None = None  # that is being asked, or that holds the attempt back
        self._permits: list[tuple[Gate, Permit]] = []
        # By id, the gates that have held it back and not yet let it pass, and since when it has waited.
        self._places: dict[int, tuple[Gate, float]] = {}

    @property
    def patient(self) -> bool:  # type: ignore[override]
        return not self._host.has_caller

    @property
    def queues(self) -> bool:  # type: ignore[override]
        return self._host.queues

    @property
    def started(self) -> bool:
        return not isnan(self.started_at)

    @property
    def waits_for_a_turn(self) -> bool:
        """Whether it is held back by a gate that only spaces attempts out. One of another role may be shut."""
        return self.gate is not None and self.gate.role in ORDER

    def utc(self) -> float:
        return self._host.utc()

    def report(self, gate: Gate, state: str) -> None:
        self.lock.defer(self._host.report.gate_changed, gate, state)

    def report_limit(self, gate: Gate, limit: float) -> None:
        self.lock.defer(self._host.report.limit_changed, self.policy.name, gate, limit)

    def ask(self) -> Wait | Refusal | None:
        """None if the attempt may start now. Otherwise the answer of `gate`."""
        return self.lock.run(Admission._ask, self)

    def ask_ahead(self, seconds: float) -> Wait | Refusal | None:
        """A refusal that would still stand after this long, or a wait for a server to say. Otherwise None."""
        return self.lock.run(self._ask_ahead, seconds)

    def adopt(self) -> None:
        """Count an attempt that is already running, which another process may have started."""
        self.running = True
        self.lock.run(self._ask, counts_running(self.policy))

    def ask_late(self) -> Wait | Refusal | None:
        """As `ask`, for an attempt that has gone ahead. It waits only where it can still take its turn."""
        self.running = self._pays_late = True
        return self.ask()

    def follow(self, policy: Policy) -> None:
        """Go on under a reloaded policy. If its gates are not the same ones, the attempt starts again among them."""
        if list(map(id, in_order(policy))) != list(map(id, self._gates)):
            self.cancel()
            self.hedge = None
            self._gates, self.lock = plan_of(policy).gates
        self.policy = policy

    def progress(self) -> None:
        if not self.progressed:
            self.progressed = True
            self.lock.run(Admission._progress, self)

    def settle(self, cost: float) -> None:
        """The running attempt has learned its true cost."""
        self.lock.run(self._settle, cost)

    def release(self, outcome: Outcome | None) -> None:
        """The attempt has ended so. None means that it never started after all."""
        for _, permit in self._permits:
            if permit.wants_outcome or outcome is None:
                return self.lock.run(self._give_back, outcome)
        return self._permits.clear()

    def release_after(self, kind: str, failure: Failure) -> None:
        """The attempt has failed. Progress shows a healthy service, and a fatal failure is the caller's fault."""
        hinted = first_hint(failure)
        if self.progressed or failure.ran_for is not None or kind in ("success", "success_on_retry"):
            healthy: bool | None = True
        else:
            healthy = None if kind == "fatal" and not hinted.no_retry else False
        hint, most = hinted.retry_after, self.policy.max_hint
        self.release(Outcome(healthy, kind, failure, hint if hint is None or most is None else min(hint, most)))

    def cancel(self) -> None:
        """The attempt was abandoned. Safe in a finalizer or a signal handler."""
        if self._permits or self._places or self.gate is not None:
            self.lock.run_soon(self._give_back, _CANCELLED if self.started else None)

    def _ask_ahead(self, seconds: float) -> Wait | Refusal | None:
        now = self._host.now()
        for gate in self._gates:
            answer = self._ask([gate], ahead=True) if gate.refuses else None
            if isinstance(answer, Refusal) and (answer.retry_after is None or answer.retry_after > seconds):
                return self._hold_back(answer, now)
            if isinstance(answer, Wait) and answer.pending:
                return self._hold_back(answer, now)
            if answer is not None:
                self._withdraw(gate, now)
        self._give_back(None, _is_lasting)
        return None

    def _ask(self, gates: Iterable[Gate] | None = None, ahead: bool = False) -> Wait | Refusal | None:
        """Collect permits, up to the first gate that gives none."""
        now, permits, places = self._host.now(), self._permits, self._places
        if gates is None:
            gates = self._gates
        if permits or places:
            self.woken = False
            gates = self._not_passed(gates, now)
        for gate in gates:
            self.gate = gate
            try:
                answer = front_of(gate).admit(self, now) if gate.per_group else gate.admit(self, now)
            except Exception as error:
                raise RuntimeError(
                    f"gate {label(gate)} of policy {self.policy.name} raised {described(error)}"
                ) from error
            if isinstance(answer, Permit):
                permits.append((gate, answer))
                if places:
                    self._forget_place(gate, now)
            elif not isinstance(answer, Wait | Refusal):
                getattr(answer, "close", lambda: None)()  # a coroutine would warn that it was never awaited
                what = f"the class {answer.__name__}" if isinstance(answer, type) else type(answer).__name__
                problem = f"answered {what}, not Permit, Wait or Refusal"
                raise TypeError(f"gate {label(gate)} of policy {self.policy.name} {problem}")
            elif self.running and not (isinstance(answer, Wait) and self._pays_late and _can_be_paid_late(answer)):
                self._withdraw(gate, now)
            else:
                return answer if ahead else self._hold_back(answer, now)
        self.gate = None
        if not ahead:
            self.started_at = now
        return None

    def _not_passed(self, gates: Iterable[Gate], now: float) -> Iterator[Gate]:
        """The gates that are still to be asked. If it gets past them all, no limiter need expect it any longer."""
        passed = [id(gate) for gate, _ in self._permits]
        yield from [gate for gate in gates if id(gate) not in passed] if passed else gates
        if self._expected_at:
            self._expect((), None, now)

    def _hold_back(self, answer: Wait | Refusal, now: float) -> Wait | Refusal:
        gate = self.gate
        assert gate is not None
        in_line, pending = (answer.in_line, answer.pending) if isinstance(answer, Wait) else (False, False)
        _, since = self._places.get(id(gate), (gate, inf))
        if since == inf and not (pending or self.is_copy):
            self.lock.defer(self._host.report.held_back, self.policy.name, gate, self)
            since = now
        self._places[id(gate)], watchers_of(gate)[self] = (gate, since), None
        passed = tuple(other for other, _ in self._permits if other.role == "limiter")
        if in_line and not pending and self._must_yield_slot(gate):
            self._has_yielded = True
            self._give_back(None, _is_lasting_in_a_group)
        elif self._permits or len(self._places) > 1:
            self._give_back(None, _is_lasting if in_line else lambda other, permit: other is gate)
        if passed and isinstance(answer, Wait):
            self._expect(passed, now if pending else now + answer.seconds, now)
        elif self._expected_at and (gate.role != "limiter" or isinstance(answer, Refusal)):
            self._expect((), None, now)
        return answer

    def _must_yield_slot(self, gate: Gate) -> bool:
        """Whether to give back a slot that all groups share, while it waits for its own group's limiter.

        One group's backlog must not sit on those slots. It yields only once, or it could go to and fro for ever.
        """
        is_groups_own = gate.per_group and gate.role == "limiter" and self.group is not None
        return is_groups_own and not (self._has_yielded or self.running)

    def _expect(self, limiters: tuple[Gate, ...], due: float | None, now: float) -> None:
        """Tell limiters when the attempt will be back, or with no time, tell all that were told that it will not."""
        self._expected_at += tuple(gate for gate in limiters if not any(gate is known for known in self._expected_at))
        for gate in self._expected_at if due is None else limiters:
            try:
                front_of(gate).expect(self, due, now)
            except Exception as error:
                self._blame(gate, error)
        if due is None:
            self._expected_at = ()

    def _give_back(self, outcome: Outcome | None, keep: Callable[[Gate, Permit | None], bool] | None = None) -> None:
        """Release permits and leave lines, except those to `keep`, which gets None for a place in a line."""
        now, permits = self._host.now(), self._permits
        index = len(permits)
        while index:
            index -= 1
            gate, permit = permits[index]
            if keep is None or not keep(gate, permit):
                try:
                    if permit.wants_outcome or outcome is None:
                        permit.release(self, outcome, now)
                except Exception as error:
                    self._blame(gate, error)
                del permits[index]
        if self.gate is not None:  # whose `admit` may have been interrupted
            self._places.setdefault(id(self.gate), (self.gate, inf))
        if self._places:
            if keep is None and self._expected_at:
                self._expect((), None, now)
            for gate, _ in list(self._places.values()):
                if keep is None or not keep(gate, None):
                    self._withdraw(gate, now)

    def _settle(self, cost: float) -> None:
        now = self._host.now()
        for gate, permit in self._permits:
            try:
                permit.settle(self, cost, now)
            except Exception as error:
                self._blame(gate, error)
        self.cost = cost

    def _progress(self) -> None:
        now = self._host.now()
        for gate, permit in self._permits:
            try:
                permit.progress(self, now)
            except Exception as error:
                self._blame(gate, error)

    def _withdraw(self, gate: Gate, now: float) -> None:
        try:
            front_of(gate).withdraw(self, now)
        except Exception as error:
            self._blame(gate, error)
        self._forget_place(gate, None)
        if self.gate is gate:
            self.gate = None

    def _forget_place(self, gate: Gate, passed_at: float | None) -> None:
        watchers_of(gate).pop(self, None)
        _, since = self._places.pop(id(gate), (gate, inf))
        if passed_at is not None and since < inf:
            self.lock.defer(self._host.report.waited, self.policy.name, gate, passed_at - since)

    def _blame(self, gate: Gate, error: Exception) -> None:
        """Report a fault, and go on: the other gates need their permits back, and the caller its result."""
        self.lock.defer(self._host.report.gate_failed, gate, error)


def _is_lasting(gate: Gate, permit: Permit | None) -> bool:
    return permit is None or permit.lasting


def _is_lasting_in_a_group(gate: Gate, permit: Permit | None) -> bool:
    return permit is None or (permit.lasting and (gate.per_group or gate.role != "concurrency"))


def _can_be_paid_late(wait: Wait) -> bool:
    """Whether an attempt that is already running can still take its turn, as it can for a token."""
    return wait.pending or (wait.in_line and wait.seconds < inf)


def _adapted(limiter: object) -> Gate:
    from holdoff.gates.async_limiter import AsyncLimiterGate  # it imports asyncio

    return AsyncLimiterGate(limiter)  # type: ignore[arg-type]
