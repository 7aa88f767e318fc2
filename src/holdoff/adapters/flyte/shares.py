"""A policy's gates, shared out among the places where the SDK has limits of its own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from holdoff import clock
from holdoff.core.gate import role_of
from holdoff.core.policy import Policy, PolicySource, with_gates
from holdoff.drivers import hosts
from holdoff.engine.execution import Execution, Step
from holdoff.gates import waiting
from holdoff.gates.protocol import Wait


class Share:
    """A policy with the gates that `choose` gives for it. It follows reloads."""

    def __init__(self, source: PolicySource, choose: Callable[[Policy], list[Any]], *, timeouts: bool = False) -> None:
        self._source, self._choose, self._timeouts = source, choose, timeouts
        self._made_of: list[Any] = []

    @property
    def current(self) -> Policy:
        gates = self._choose(whole := self._source.current)
        if list(map(id, self._made_of)) != list(map(id, [whole, *gates])):
            self._share, self._made_of = with_gates(whole, gates, timeouts=self._timeouts), [whole, *gates]
        return self._share


def gates_of(policy: Policy, role: str) -> list[Any]:
    return [gate for gate in policy.gates.values() if role_of(gate) == role]


def gates_except(policy: Policy, *roles: str) -> list[Any]:
    return [gate for gate in policy.gates.values() if role_of(gate) not in roles]


class Children:
    """The policy's concurrency limit in place of the SDK's semaphores. A child holds its slot until it has ended."""

    def __init__(self, slots: PolicySource, semaphores: dict[str, asyncio.Semaphore]) -> None:
        self._slots, self._semaphores, self.pop = slots, semaphores, semaphores.pop

    def __getitem__(self, parent: str) -> contextlib.AbstractAsyncContextManager[None]:
        return _passing(self._slots, parent) if self._slots.current.gates else self._semaphores[parent]


@contextlib.asynccontextmanager
async def _passing(source: PolicySource, group: str) -> AsyncIterator[None]:
    """Wait at a policy's gates, and hold what they give for as long as the block lasts."""
    execution = Execution(source, hosts.QUEUE, group=group)
    try:
        while not isinstance(step := execution.next(clock.current.now()), Step):
            assert execution.admission is not None
            await waiting.suspend(
                execution.admission.request, step if isinstance(step, Wait) else Wait(step.retry_after or 1)
            )
        yield
    finally:
        execution.cancel()
