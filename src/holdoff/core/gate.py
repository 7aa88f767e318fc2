"""What a policy knows of its gates: it carries them to the drivers, and the step never touches them."""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, runtime_checkable

import attrs

ROLES = ("limiter", "budget", "breaker", "concurrency")


@attrs.define(eq=False)
class Gate:
    """A shared, mutable part of a policy that sees all keys. Every gate is safe across threads and loops."""

    role: ClassVar[str]
    if TYPE_CHECKING:
        __attrs_attrs__: ClassVar[Any]

    name: str = attrs.field(default="", kw_only=True)

    def _label(self) -> str:
        """The name under which the gate gives up: `breaker`, or `breaker.api` for a named one."""
        return f"{self.role}.{self.name}" if self.name else self.role

    def _retune(self, other: Self) -> None:
        """Take another gate's settings, and keep what this one has counted."""
        for field in attrs.fields(type(self)):
            if field.init:
                setattr(self, field.name, getattr(other, field.name))


@runtime_checkable
class AsyncLimiter(Protocol):
    """aiolimiter's limiter, known by its shape so that nothing has to import it."""

    max_rate: float
    time_period: float

    def has_capacity(self, amount: float = 1) -> bool: ...

    async def acquire(self, amount: float = 1) -> None: ...
