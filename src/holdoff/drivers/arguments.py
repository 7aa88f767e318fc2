"""Checks on the policies and hooks that callers give to a driver."""

from collections.abc import Awaitable
from typing import Any

from holdoff.core.gate import GateBase
from holdoff.core.policy import Policy, PolicySource


def source_of(policy: object) -> PolicySource:
    if not isinstance(getattr(policy, "current", None), Policy):
        hint = f": holdoff.load().policy({policy!r}) gives one" if isinstance(policy, str) else ""
        raise TypeError(f"expected a Policy, not {type(policy).__name__}{hint}")
    return policy  # type: ignore[return-value]


def refuse_async_limiter(policy: Policy) -> None:
    if (limiter := policy.gates.get("limiter")) is not None and not isinstance(limiter, GateBase):
        cure = 'make the function `async def`, or use a TokenBucket (backend = "holdoff")'
        raise TypeError(f"policy {policy.name}: an AsyncLimiter works only in async code; {cure}")


async def settle(result: object) -> None:
    """Await what a hook returned, if it needs that."""
    if result is not None and isinstance(result, Awaitable):
        await result


def refuse_awaitable(result: Any) -> None:
    if result is not None and isinstance(result, Awaitable):
        getattr(result, "close", lambda: None)()
        raise TypeError("an async hook needs async work: this work is sync, so nothing can await it")
