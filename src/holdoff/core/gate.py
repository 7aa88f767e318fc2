"""What a policy knows of its gates: it carries them to the drivers, and the step never touches them."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Protocol, runtime_checkable

# The roles that have a key of their own in a policy's table. A gate may also have a role that is not here.
ROLES = ("limiter", "budget", "breaker", "concurrency", "hedge")


class GateBase:
    """All that the core sees of a `holdoff.Gate`."""

    # They are declared on this base so that attrs does not take them for fields.
    __slots__ = ("_clock", "_group", "_groups", "_lock", "_watchers")

    role: ClassVar[str]
    name: str


@runtime_checkable
class AsyncLimiter(Protocol):
    """aiolimiter's limiter, known by its shape so that nothing has to import it."""

    max_rate: float
    time_period: float

    def has_capacity(self, amount: float = 1) -> bool: ...

    async def acquire(self, amount: float = 1) -> None: ...


def label(gate: GateBase | AsyncLimiter) -> str:
    """The name under which a gate gives up: `breaker`, or `breaker.api` for a named one."""
    if not isinstance(gate, GateBase):
        return "limiter"
    return f"{gate.role}.{gate.name}" if gate.name else gate.role


def group_of(gate: GateBase) -> Hashable:
    """The group that a gate's copy counts. None for a policy's own gate."""
    return getattr(gate, "_group", None)


def role_of(gate: GateBase | AsyncLimiter) -> str:
    return gate.role if isinstance(gate, GateBase) else "limiter"


def place(gate: GateBase | AsyncLimiter, among: Iterable[GateBase | AsyncLimiter] = ()) -> str:
    """A gate's key in `policy.gates`: a built-in role, or else its label. Several limiters go by their labels too."""
    role = role_of(gate)
    is_one_of_several = role == "limiter" and any(role_of(other) == role and other is not gate for other in among)
    return role if role in ROLES and not is_one_of_several else label(gate)


def by_place(gates: Iterable[GateBase | AsyncLimiter]) -> dict[str, Any]:
    gates, placed = list(gates), dict[str, Any]()
    for gate in gates:
        if placed.setdefault(key := place(gate, gates), gate) is not gate:
            cure = "" if key in ROLES and key != "limiter" else "; give one a name= of its own"
            raise ValueError(f"a policy takes one {key}, not two{cure}")
    if len(several := limiters(placed.values())) > 1 and not all(isinstance(gate, GateBase) for gate in several):
        raise ValueError(
            "aiolimiter cannot give back an unused token, so it must be a policy's only limiter; use a TokenBucket"
        )
    return placed


def limiters(gates: Iterable[Any]) -> list[Any]:
    return [gate for gate in gates if role_of(gate) == "limiter"]


def rank(place: str) -> tuple[int, str]:
    """The sort key for listing a policy's gates: the built-in roles come first."""
    role = place.partition(".")[0]
    return ROLES.index(role) if role in ROLES else len(ROLES), place


def picklable(gate: GateBase | AsyncLimiter) -> object:
    """What to pickle for a gate, so that the copy has its settings and fresh counts."""
    return gate if isinstance(gate, GateBase) else _stand_ins.setdefault(id(gate), _LimiterSettings(gate))


class _LimiterSettings:
    """Loads as a new `AsyncLimiter`. One that has been used holds its event loop, and does not pickle itself."""

    def __init__(self, limiter: AsyncLimiter) -> None:
        self._limiter = limiter

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._limiter), (self._limiter.max_rate, self._limiter.time_period)


# One for each limiter while it is being pickled, so that policies that share a limiter still share its copy.
_stand_ins = weakref.WeakValueDictionary[int, _LimiterSettings]()
