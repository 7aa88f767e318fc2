"""The loop that keeps a set of keys reconciled: a `RetryQueue` whose handler is `reconcile`."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING

from holdoff import telemetry
from holdoff.core.backoff import Backoff
from holdoff.core.classify import Classify
from holdoff.core.decision import Decision
from holdoff.core.policy import Policy
from holdoff.core.state import StateError
from holdoff.drivers.arguments import settle
from holdoff.drivers.ports import key_text
from holdoff.drivers.queue import RetryQueue

if TYPE_CHECKING:
    from holdoff.drivers.reconciler import Reconciler

# For the controller's own troubles, such as a store that is down. They are no key's fault, and may outlast any cap.
_CONTROLLER_ERRORS = Policy(
    Classify(transient="*", fatal=StateError), Backoff(initial=0.1, max=30), endless=True, name="reconcile-loop"
)


async def keep_reconciled(
    reconciler: "Reconciler",
    keys: Iterable[str] | AsyncIterable[str],
    workers: int,
    on_end: Callable[[str, Decision], object] | None,
) -> None:
    if isinstance(keys, str):
        raise TypeError("keys must be a collection of keys, not one string")
    damaged: list[BaseException] = []
    unfinished: set[str] = set()

    async def reconcile(key: str) -> None:
        unfinished.add(key)
        result = await reconciler.reconcile(key)
        if result.requeue_after is not None:
            queue.add(key, after=max(result.requeue_after, 1e-3))
            return
        unfinished.discard(key)
        if on_end is not None:
            try:
                await settle(on_end(key, result.decision))
            except Exception as error:
                telemetry.hook_failed(_CONTROLLER_ERRORS.name, error)

    def warn(key: str, error: Exception, decision: Decision) -> None:
        telemetry.logger.warning("could not reconcile %r: %s", key, str(decision))

    def keep_first(key: str, error: BaseException) -> None:
        unfinished.discard(key)
        damaged[:] = damaged or [error]

    def wake(key: str) -> None:
        """Or an aborted key would sleep out its backoff."""
        if key in unfinished:
            queue.add(key)

    queue: RetryQueue[str, None] = RetryQueue(
        _CONTROLLER_ERRORS, reconcile, workers, on_retry=warn, on_give_up=keep_first
    )
    reconciler._on_abort.append(wake)
    try:
        async with queue:
            if isinstance(keys, AsyncIterable):
                async for key in keys:
                    queue.add(key_text(key))
            else:
                await reconciler._count_live_attempts(keys := list(map(key_text, keys)))
                for key in keys:
                    queue.add(key)
    finally:
        reconciler._on_abort.remove(wake)
    if damaged:
        raise damaged[0]
