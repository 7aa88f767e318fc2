"""Stopping a cancelled child on the server, also one whose enqueue turns out to have landed."""

import asyncio
import contextlib
import copy
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from holdoff import telemetry
from holdoff.adapters.flyte import sdk
from holdoff.adapters.flyte.enqueues import Enqueues
from holdoff.adapters.flyte.shares import Share, gates_except, gates_of
from holdoff.core.masking import described
from holdoff.core.policy import Policy, PolicySource
from holdoff.drivers.calls.retry import retry

_SERVICES = ("_queue_service", "_actions_service")
_METHODS = ("abort", "abort_queued_action", "AbortQueuedAction")


class _Work:
    """The aborts of one controller."""

    def __init__(self, policy: PolicySource) -> None:
        self.policy = policy
        self.tasks: set[asyncio.Task[None]] = set()
        self.unwanted: set[str] = set()  # cancelled, and not known to have landed

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self.tasks.discard)
        return task


class Aborts:
    """Retries aborts under a policy.

    `sdk_cancel` is the SDK's own method, which sends one abort and drops its error.
    """

    def __init__(self, source: PolicySource, enqueues: Enqueues, sdk_cancel: Callable[..., Awaitable[None]]) -> None:
        self._source, self._enqueues, self._sdk_cancel = source, enqueues, sdk_cancel
        self._work = weakref.WeakKeyDictionary[Any, _Work]()

    async def cancel(self, controller: Any, action: Any) -> None:
        """Abort a child. This is shielded, so that a second cancellation does not leave the child running."""
        await asyncio.shield(self._work_of(controller).start(self._cancel(controller, action)))

    def notice(self, controller: Any, action: Any) -> None:
        """Take news of an action. A cancelled one that has started is aborted, and one submitted again is wanted."""
        if (work := self._work.get(controller)) is None or action.is_terminal():
            return
        if action.is_started():
            self._landed(controller, action)
        else:
            work.unwanted.discard(sdk.key_of(action))

    async def finish(self, controller: Any) -> None:
        """Wait for the aborts under way. The process ends soon after its controller stops."""
        while (work := self._work.get(controller)) is not None and work.tasks:
            await asyncio.wait(work.tasks)

    def _work_of(self, controller: Any) -> _Work:
        if controller not in self._work:
            own = vars(controller)["_rate_limiter"]

            def gates(policy: Policy) -> list[Any]:
                return gates_except(policy, "limiter") + (gates_of(policy, "limiter") or self._enqueues.limiters(own))

            self._work[controller] = _Work(Share(self._source, gates, timeouts=True))
        return self._work[controller]

    async def _cancel(self, controller: Any, action: Any) -> None:
        # If the watch saw the child before it was submitted, only the informer's copy knows that it runs.
        if not action.is_terminal() and (informer := await sdk.informer_of(controller, action)):
            action = await informer.get(action.name) or action
        on_its_way, work = self._enqueues.withdraw(controller, action), self._work[controller]
        if not action.is_started():
            work.unwanted.add(sdk.key_of(action))
            if on_its_way is not None:
                work.start(self._follow(controller, action, on_its_way))
        await self._abort(controller, action)

    async def _follow(self, controller: Any, action: Any, enqueue: "asyncio.Task[bool]") -> None:
        await asyncio.wait([enqueue])
        if not enqueue.cancelled() and enqueue.result():
            self._landed(controller, action)

    def _landed(self, controller: Any, action: Any) -> None:
        if (key := sdk.key_of(action)) in (work := self._work[controller]).unwanted:
            work.unwanted.remove(key)
            running = copy.copy(action)
            running.phase = None  # the SDK sends nothing for one that it has marked as aborted
            work.start(self._abort(controller, running))

    async def _abort(self, controller: Any, action: Any) -> None:
        policy = self._work[controller].policy
        services = {name: _retrying(getattr(controller, name, None), policy, action) for name in _SERVICES}
        with contextlib.suppress(_GaveUp):
            await self._sdk_cancel(sdk.StandIn(controller, _rate_limiter=contextlib.nullcontext(), **services), action)
            return
        await sdk.wake_waiter(controller, action)


class _GaveUp(Exception):
    """Passes through the SDK, which would take the RPC's own error for a reason not to wake the waiter."""


def _retrying(service: Any, policy: PolicySource, action: Any) -> Any:
    """A client whose aborts are retried."""

    def under_policy(method: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[None]]:
        async def send(*arguments: Any, **options: Any) -> None:
            async def abort() -> None:
                with sdk.cancellable():
                    await method(*arguments, **options)

            try:
                await retry(policy)(abort)()
            except Exception as error:
                telemetry.logger.error("could not abort %s, which may still run: %s", action.name, described(error))
                raise _GaveUp from error

        return send

    methods = {name: under_policy(getattr(service, name)) for name in _METHODS if hasattr(service, name)}
    return service and sdk.StandIn(service, **methods)
