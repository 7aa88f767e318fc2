"""The SDK's workers hand each new action to a `RetryQueue` and go on. The queue calls the SDK's own launch."""

import asyncio
import contextvars
import os
import weakref
from typing import Any

from holdoff.adapters.flyte import sdk
from holdoff.adapters.flyte.hangs import Hangs
from holdoff.adapters.flyte.shares import Share, gates_except, gates_of
from holdoff.core.outcome import own_give_up
from holdoff.core.policy import Policy, PolicySource
from holdoff.drivers.queue.queue import RetryQueue

has_token = contextvars.ContextVar("has_token", default=False)


class _Queue(RetryQueue[tuple[Any, Any], None]):
    """An enqueue that hangs stops counting against the workers, unless the user has capped those in flight."""

    def __init__(self, policy: PolicySource, workers: int) -> None:
        super().__init__(policy, self._send, workers)
        self._is_capped, self._hangs = "_F_CTRL_WORKERS" in os.environ, Hangs(self._hung)

    async def _send(self, item: tuple[Any, Any]) -> None:
        controller, action = item
        if action.is_started() or not controller._running:
            raise asyncio.CancelledError  # no longer wanted. A breaker must not take that for a success.
        with self._hangs.watching(controller._enqueue_timeout):
            await _launch(controller, action)

    def _hung(self, worker: "asyncio.Task[None]") -> None:
        if not self._is_capped:
            self._pool.set_aside(worker)


class Enqueues:
    """One queue for each controller, on that controller's loop. An idle queue holds no task, so none is closed."""

    def __init__(self, source: PolicySource) -> None:
        self._source = source
        self._queues = weakref.WeakKeyDictionary[Any, _Queue]()
        self._tasks: dict[int, asyncio.Task[bool]] = {}  # by the id of the action, which the task keeps alive

    def limiters(self, own: Any) -> list[Any]:
        """The policy's limiters, or else the SDK's `own`."""
        return gates_of(self._source.current, "limiter") or [own]

    async def take(self, controller: Any, action: Any) -> None:
        if controller not in self._queues:
            own = vars(controller)["_rate_limiter"]

            def gates(policy: Policy) -> list[Any]:
                """`Children` has the concurrency limit, and a launch is never made twice at once."""
                return gates_except(policy, "concurrency", "hedge", "limiter") + self.limiters(own)

            # With no time-outs. The SDK must see its own deadline pass, to find out that its connections are dead.
            share = Share(self._source, gates)
            self._queues[controller] = await _Queue(share, controller._workers).__aenter__()
        if id(action) not in self._tasks:
            task = self._tasks[id(action)] = asyncio.create_task(self._see_through(controller, action))
            task.add_done_callback(lambda _: self._tasks.pop(id(action)))

    def withdraw(self, controller: Any, action: Any) -> "asyncio.Task[bool] | None":
        """Take a cancelled action out of its wait.

        As in the SDK, an enqueue that is on its way is left to finish. Its task is returned, and says if it landed.
        """
        if (queue := self._queues.get(controller)) is None:
            return None
        try:
            queue.attempt(key := sdk.key_of(action))
        except KeyError:
            queue.cancel(key)
            return None
        return self._tasks.get(id(action))

    async def _see_through(self, controller: Any, action: Any) -> bool:
        if action.is_started():  # cancelled since it was handed over
            return False
        try:
            await self._queues[controller].submit((controller, action), key=sdk.key_of(action))
        except Exception as error:
            if not action.is_started():  # or else an attempt landed after all, and the watch has seen it
                await _fail(controller, action, error)
            return False
        action.mark_started()  # so that cancelling it aborts it on the server
        return True


async def _launch(controller: Any, action: Any) -> None:
    has_token.set(True)
    try:
        return await controller._bg_launch(action)  # type: ignore[no-any-return]
    except sdk.SdkError as verdict:
        error = verdict.__cause__ or verdict  # the policy judges the RPC's error, not the SDK's opinion of it
    if action.is_started():
        raise asyncio.CancelledError  # it was started or cancelled meanwhile, so no retry is needed
    raise error


async def _fail(controller: Any, action: Any, error: Exception) -> None:
    """Fail one action as the SDK would, with the same error codes."""
    gave_up = own_give_up(error)
    code = "SlowDownError" if gave_up and gave_up.rule != "fatal" else "RuntimeSystemError"
    action.set_client_error(sdk.system_error(code, f"Could not enqueue action {action.name}", error))
    await sdk.wake_waiter(controller, action)
