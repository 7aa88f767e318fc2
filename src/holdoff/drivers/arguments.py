"""Checks on the policies and hooks that callers give to a driver."""

import functools
import inspect
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from holdoff import loops, telemetry
from holdoff.core.gate import GateBase
from holdoff.core.policy import Policy, PolicySource

if TYPE_CHECKING:
    from holdoff.gates.stop import Stop


def source_of(policy: object) -> PolicySource:
    if not isinstance(getattr(policy, "current", None), Policy):
        hint = f": holdoff.load().policy({policy!r}) gives one" if isinstance(policy, str) else ""
        raise TypeError(f"expected a Policy, not {type(policy).__name__}{hint}")
    return policy  # type: ignore[return-value]


def check_functions(**arguments: object) -> None:
    for name, function in arguments.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name}: expected a function that gives the cost, not {type(function).__name__}")
        if inspect.iscoroutinefunction(function):
            raise TypeError(f"{name} cannot be async")


def check_hooks(**arguments: object) -> None:
    for name, hook in arguments.items():
        if hook and not callable(hook):
            raise TypeError(f"{name}: expected a function, not {type(hook).__name__}")


def stop_of(event: Any) -> "Stop | None":
    if event is None:
        return None
    if isinstance(event, type) or not callable(getattr(event, "is_set", None)):
        raise TypeError(f"stop: expected an event, such as threading.Event(), not {type(event).__name__}")
    from holdoff.gates.stop import EventStop  # most programs never need it

    return EventStop(event)


def refuse_async_limiter(policy: Policy) -> None:
    if (limiter := policy.gates.get("limiter")) is not None and not isinstance(limiter, GateBase):
        cure = 'make the function `async def`, or use a TokenBucket (backend = "holdoff")'
        raise TypeError(f"policy {policy.name}: an AsyncLimiter works only in async code; {cure}")


def refuse_hedge(source: PolicySource, driver: str, cure: str = "") -> None:
    """Raise if the policy has a hedge that is not optional. A driver that cannot hedge calls this as it is built.

    A hedge that a reload brings only warns, since a reload must not stop running work.
    """
    policy = source.current
    if (hedge := policy.gates.get("hedge")) is not None:
        if not getattr(hedge, "optional", False):
            advice = f"{cure}leave the hedge out, or make it optional"
            raise TypeError(f"policy {policy.name} has a hedge, but {driver} cannot hedge; {advice}")
        warn_of_hedge(policy.name, driver)
    if source is not policy:
        getattr(source, "unhedged_by", set[str]()).add(driver)


def hedges_here(source: PolicySource) -> bool:
    """Whether the running event loop can race the sends of a policy that has a hedge."""
    if not loops.on_trio():
        return True
    if source is source.current:
        refuse_hedge(source, "Trio", "use asyncio, ")
    warn_of_hedge(source.current.name, "Trio")
    return False


@functools.lru_cache(maxsize=1024)
def warn_of_hedge(policy: str, driver: str) -> None:
    """Log that a driver cannot hedge. It does so once, since some drivers are built for each call."""
    telemetry.not_hedged(policy, driver)


async def settle(result: object) -> None:
    """Await what a hook returned, if it needs that."""
    if result is not None and isinstance(result, Awaitable):
        await result


def refuse_awaitable(result: Any) -> None:
    if result is not None and isinstance(result, Awaitable):
        getattr(result, "close", lambda: None)()
        raise TypeError("an async hook needs async work: this work is sync, so make the hook a plain function")
