"""What a hedge adds to a policy's bounds, and when it does nothing."""

from collections.abc import Iterator
from math import inf

from holdoff.analysis.check.report import Note
from holdoff.core.policy import Policy
from holdoff.core.values import spell
from holdoff.gates.concurrency import ConcurrencyLimit
from holdoff.gates.hedge import Hedge


def sends_per_attempt(policy: Policy) -> int:
    """The most sends in one attempt. The hedge's budget is ignored, since one key may spend all that it has saved."""
    return 1 + hedge.copies if isinstance(hedge := policy.gates.get("hedge"), Hedge) else 1


def find_warnings(policy: Policy) -> Iterator[Note]:
    hedge, slots = policy.gates.get("hedge"), policy.gates.get("concurrency")
    if not isinstance(hedge, Hedge) or hedge.on_failure == "grpc":  # which also sends a copy after a failure
        return
    timeout = min(policy.attempt_timeout or inf, policy.progress_timeout or inf)
    if hedge.after is not None and hedge.after >= timeout:
        reason = f"it waits {spell(hedge.after)}, and an attempt with no answer times out after {spell(timeout)}"
    elif isinstance(slots, ConcurrencyLimit) and slots.limit == 1:
        reason = "the first send holds the only slot of the concurrency limit"
    else:
        return
    yield Note("idle_hedge", "hedge", f"The hedge can never send a copy: {reason}.")
