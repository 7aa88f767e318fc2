"""What the adapter relies on in the SDK, and the ways in which it reaches in."""

import asyncio
import contextlib
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from holdoff import extras
from holdoff.core.masking import described
from holdoff.core.outcome import own_give_up, sentence

with extras.required("flyte"):
    import flyte
    import flyte.errors

SdkError = flyte.errors.BaseRuntimeError

_PACKAGE = "flyte._internal.controllers.remote"
# By the SDK's module. Of a tuple, any one will do: the first is as in the latest release, and the last as in 2.0.0b30.
_EXPECTED: dict[str, list[str | tuple[str, ...]]] = {
    "_core": [
        "class Controller:",
        "await self._bg_process(action)",
        "async def _bg_process(self, action: Action):",
        "async def _bg_cancel_action(self, action: Action):",
        "async def _bg_launch(self, action: Action):",
        "async def _bg_stop(self):",
        "def _bg_handle_informer_error(self, task: asyncio.Task):",
        "async with self._rate_limiter:",
        "self._enqueue_timeout = ",
        "self._workers = ",
        "self._running = False",
        "await self._informers.get(run_name=action.run_name, parent_action_name=action.parent_action_name)",
        "await informer.fire_completion_event(action.name)",
        "action.set_client_error(",
        "raise flyte.errors.SlowDownError(",
        ("self._queue_service.abort_queued_action(", "self._queue_service.AbortQueuedAction("),
    ],
    "_informer": [
        "class Informer:",
        "async def watch(self):",
        "self._watch_task = asyncio.create_task(self.watch()",
        "self._client = client",
        "self._ready = asyncio.Event()",
        "self._cache: Dict[str, Informer] = {}",
        "self._cache: Dict[str, Action] = {}",
        "await self._action_cache.submit(action)",
        ("self._client).watch(", "self._client.watch(", "self._client.Watch("),
    ],
    "_controller": ["class RemoteController(Controller):", "async with self._parent_action_semaphore["],
    "_action": ["def is_started(self)", "def mark_started(self)", "def is_terminal(self)"],
}


def recognise() -> tuple[Any, Any]:
    """Check that the SDK's source is as expected, and return its classes `Controller` and `Informer`."""
    refusal = f"holdoff does not recognise flyte {flyte.__version__}, and has changed nothing"
    modules = {}
    for name, expected in _EXPECTED.items():
        try:
            modules[name] = importlib.import_module(f"{_PACKAGE}.{name}")
            text = inspect.getsource(modules[name])
        except (ImportError, OSError) as error:
            raise RuntimeError(f"{refusal}: cannot read {_PACKAGE}.{name}: {error}") from error
        for forms in ((each,) if isinstance(each, str) else each for each in expected):
            if not any(form in text for form in forms):
                raise RuntimeError(f"{refusal}: {_PACKAGE}.{name} has no {forms[0]!r}")
    return modules["_core"].Controller, modules["_informer"].Informer


class StandIn:
    """Reads as an object of the SDK's does, except for some attributes."""

    def __init__(self, original: Any, **changed: Any) -> None:
        self._original = original
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def key_of(action: Any) -> str:
    return f"{action.run_name}/{action.name}"


async def informer_of(controller: Any, action: Any) -> Any:
    """The informer of the action's parent, or None if it has none."""
    return await controller._informers.get(run_name=action.run_name, parent_action_name=action.parent_action_name)


async def wake_waiter(controller: Any, action: Any) -> None:
    if informer := await informer_of(controller, action):
        await informer.fire_completion_event(action.name)


def system_error(code: str, what: str, cause: BaseException) -> Exception:
    """The error that a parent gets. It names the rule, if one gave up."""
    # Flyte records only this message, so it needs the cause's text.
    gave_up = own_give_up(cause)
    reason = f"holdoff: {sentence(gave_up, str)}" if gave_up else described(cause)
    error: Exception = flyte.errors.RuntimeSystemError(code, f"{what}: {reason}")
    error.__cause__ = cause
    return error


@contextlib.contextmanager
def cancellable() -> Iterator[None]:
    """Raise a task's cancellation as one. Connect turns it into the status CANCELED, which a policy would retry."""
    try:
        yield
    except Exception as error:
        if (task := asyncio.current_task()) is not None and task.cancelling():
            raise asyncio.CancelledError from error
        raise
