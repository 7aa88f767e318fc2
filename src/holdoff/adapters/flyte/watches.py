"""The SDK's watch reads one unbroken stream, which a policy reconnects underneath it."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from holdoff.adapters.flyte import sdk
from holdoff.core.policy import PolicySource
from holdoff.drivers.calls.stream import stream

_CLIENTS = ("_client", "_actions_client")
_METHODS = ("watch", "watch_for_updates", "Watch")


class _GaveUp(BaseException):
    """Passes through the SDK's loop, which would retry any `Exception`, and end silently on a CANCELED."""


class _Reconnecting(sdk.StandIn):
    """A client whose watches are under a policy."""

    def __init__(self, client: Any, policy: PolicySource) -> None:
        names = [name for name in _METHODS if hasattr(client, name)]
        super().__init__(
            client, **{name: functools.partial(_unbroken, policy, getattr(client, name)) for name in names}
        )


class Watches:
    """Puts watches under a policy. `sdk_watch` is the SDK's own method, which reads the stream into its cache."""

    def __init__(self, source: PolicySource, sdk_watch: Callable[[Any], Awaitable[None]]) -> None:
        self._source, self._sdk_watch = source, sdk_watch
        self._controllers = weakref.WeakSet[Any]()

    def watch(self, informer: Any) -> Coroutine[Any, Any, None]:
        for name in _CLIENTS:
            if (client := getattr(informer, name, None)) is not None:
                setattr(informer, name, _Reconnecting(client, self._source))
        return self._watch(informer)

    def take_over(self, controller: Any) -> None:
        """Open again, under the policy, the watches that a controller had before `install`."""
        if controller in self._controllers:
            return
        self._controllers.add(controller)
        for informer in controller._informers._cache.values():
            if informer._running and not isinstance(informer._client, _Reconnecting):
                informer._watch_task.cancel()
                informer._watch_task = asyncio.create_task(self.watch(informer))
                informer._watch_task.add_done_callback(controller._bg_handle_informer_error)

    async def _watch(self, informer: Any) -> None:
        try:
            await self._sdk_watch(informer)
            cause: BaseException = RuntimeError("the watch was cancelled")
        except _GaveUp as gave_up:
            (cause,) = gave_up.args
        except Exception as error:
            cause = error
        if informer._running:  # or else it was told to stop
            failure = sdk.system_error("InformerWatchFailure", f"Could not watch {informer.name}", cause)
            await _fail_waiters(informer, failure)
            raise failure  # to the controller, which ends the task as it does when the SDK's own watch gives up


async def _unbroken(
    policy: PolicySource, method: Callable[..., Any], request: Any, **options: Any
) -> AsyncIterator[Any]:
    options.pop("wait_for_ready", None)  # or a server that stays down would never count as a failure

    async def connect(resume: object) -> AsyncIterator[Any]:
        with sdk.cancellable():
            async for message in method(request, **options):
                yield message

    try:
        # Each connection begins with a snapshot, which the SDK merges into its cache.
        async for message in stream(connect, policy, after_items="reconnect"):
            yield message
    except Exception as error:
        raise _GaveUp(error) from None


async def _fail_waiters(informer: Any, failure: Exception) -> None:
    """Fail the informer's unfinished actions, and any that are submitted later."""

    async def fail(action: Any) -> None:
        if not (action.is_terminal() or action.has_error()):
            action.set_client_error(failure)
            action.mark_started()  # so that it is not enqueued, with nobody to see it end
        await informer.fire_completion_event(action.name)

    async def refuse(action: Any) -> None:
        await fail(await informer._action_cache.submit(action))

    informer.submit = refuse
    for action in list(informer._action_cache._cache.values()):
        await fail(action)
    informer._ready.set()  # a first submit waits for this
