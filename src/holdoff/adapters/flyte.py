"""Puts a policy in charge of the Flyte SDK's enqueue retries.

The SDK has no plug-in point, so `install` changes its `Controller` class, which reaches running controllers too.
The SDK's workers hand each new action to a `RetryQueue` and go on. The queue calls the SDK's own launch.
"""

import asyncio
import contextlib
import contextvars
import importlib
import inspect
import os
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

from holdoff import clock, extras, telemetry
from holdoff.config.load import load
from holdoff.core.gate import role_of
from holdoff.core.masking import described
from holdoff.core.outcome import why
from holdoff.core.policy import Policy, PolicySource, with_gates
from holdoff.drivers import hosts
from holdoff.drivers.arguments import refuse_hedge, source_of
from holdoff.drivers.queue.queue import RetryQueue
from holdoff.engine.execution import Execution, Step
from holdoff.gates import waiting
from holdoff.gates.protocol import Wait

with extras.required("flyte"):
    import flyte
    import flyte.errors

__all__ = ["install", "uninstall"]

_PACKAGE = "flyte._internal.controllers.remote"
# What this file relies on, by the SDK's module.
_EXPECTED = {
    "_core": (
        "class Controller:",
        "await self._bg_process(action)",
        "async def _bg_process(self, action: Action):",
        "async def _bg_cancel_action(self, action: Action):",
        "async def _bg_launch(self, action: Action):",
        "async with self._rate_limiter:",
        "self._enqueue_timeout = ",
        "self._workers = ",
        "self._running = False",
        "await self._informers.get(run_name=action.run_name, parent_action_name=action.parent_action_name)",
        "await informer.fire_completion_event(action.name)",
        "action.set_client_error(",
        "raise flyte.errors.SlowDownError(",
    ),
    "_controller": ("class RemoteController(Controller):", "async with self._parent_action_semaphore["),
    "_action": ("def is_started(self)", "def mark_started(self)"),
}

_installed = contextlib.ExitStack()
_has_token = contextvars.ContextVar("has_token", default=False)


def install(policy: PolicySource | None = None) -> None:
    """Retry enqueues under `policy`, by default `holdoff.load().policy("flyte-sdk")`. A second call replaces the first.

    On an SDK whose internals it does not recognise, it raises `RuntimeError` and changes nothing.
    """
    source = load().policy("flyte-sdk") if policy is None else source_of(policy)
    refuse_hedge(source, "the Flyte adapter")
    controller_class = _recognise()
    if os.environ.get("_F_USE_RUST_CONTROLLER", "").lower() in ("1", "true", "yes"):
        telemetry.logger.warning("_F_USE_RUST_CONTROLLER is set, and Flyte's Rust controller does not use the policy")
    uninstall()
    process, cancel, enqueuer = controller_class._bg_process, controller_class._bg_cancel_action, _Enqueuer(source)
    tokens = _Share(source, lambda role: role == "limiter")
    slots = _Share(source, lambda role: role == "concurrency")

    async def hand_over(controller: Any, action: Any) -> None:
        await (process if action.is_started() else enqueuer.take)(controller, action)

    async def withdraw_and_cancel(controller: Any, action: Any) -> None:
        enqueuer.withdraw(controller, action)
        await cancel(controller, action)

    def limiter(own: Any) -> Any:
        """Aborts share the policy's limiter with enqueues, as they share the SDK's."""
        return contextlib.nullcontext() if _has_token.get() else _passing(tokens) if tokens.current.gates else own

    controller_class._bg_process, controller_class._bg_cancel_action = hand_over, withdraw_and_cancel
    _installed.callback(setattr, controller_class, "_bg_cancel_action", cancel)
    _installed.callback(setattr, controller_class, "_bg_process", process)
    _override(controller_class, "_rate_limiter", limiter)
    _override(controller_class, "_enqueue_timeout", lambda own: source.current.attempt_timeout or own)
    _override(controller_class, "_parent_action_semaphore", lambda own: _Children(slots, own))


def uninstall() -> None:
    """Give the SDK its own retries back. Actions that the policy already has finish under it."""
    _installed.close()


def _recognise() -> Any:
    refusal = f"holdoff does not recognise flyte {flyte.__version__}, and has changed nothing"
    for name, fragments in _EXPECTED.items():
        try:
            text = inspect.getsource(importlib.import_module(f"{_PACKAGE}.{name}"))
        except (ImportError, OSError) as error:
            raise RuntimeError(f"{refusal}: cannot read {_PACKAGE}.{name}: {error}") from error
        if missing := [fragment for fragment in fragments if fragment not in text]:
            raise RuntimeError(f"{refusal}: {_PACKAGE}.{name} has no {missing[0]!r}")
    return importlib.import_module(f"{_PACKAGE}._core").Controller


def _override(cls: type, name: str, choose: Callable[[Any], Any]) -> None:
    """Stand in front of an attribute of every instance. Its own value stays in place, and is given to `choose`."""
    setattr(cls, name, property(lambda it: choose(vars(it)[name]), lambda it, own: vars(it).update({name: own})))
    _installed.callback(delattr, cls, name)


class _Children:
    """The policy's concurrency limit in place of the SDK's semaphores. A child holds its slot until it has ended."""

    def __init__(self, slots: PolicySource, semaphores: dict[str, asyncio.Semaphore]) -> None:
        self._slots, self._semaphores, self.pop = slots, semaphores, semaphores.pop

    def __getitem__(self, parent: str) -> contextlib.AbstractAsyncContextManager[None]:
        return _passing(self._slots, parent) if self._slots.current.gates else self._semaphores[parent]


@contextlib.asynccontextmanager
async def _passing(source: PolicySource, group: str | None = None) -> AsyncIterator[None]:
    """Wait at a policy's gates, and hold what they give for as long as the block lasts."""
    execution = Execution(source, hosts.QUEUE, group=group)
    try:
        while not isinstance(step := execution.next(clock.current.now()), Step):
            assert execution.admission is not None
            await waiting.suspend(execution.admission, step if isinstance(step, Wait) else Wait(step.retry_after or 1))
        yield
    finally:
        execution.cancel()


class _Share:
    """A policy with some of its gates, by their roles, and with no time-outs.

    The SDK must see its own deadline pass: that is how it finds out that its connections are dead.
    """

    def __init__(self, source: PolicySource, keeps: Callable[[str], bool], **defaults: Any) -> None:
        self._source, self._keeps, self._defaults = source, keeps, defaults
        self._whole: Policy | None = None

    @property
    def current(self) -> Policy:
        if (whole := self._source.current) is not self._whole:
            gates = [gate for gate in whole.gates.values() if self._keeps(role_of(gate))]
            gates += [gate for role, gate in self._defaults.items() if role not in map(role_of, gates)]
            self._share, self._whole = with_gates(whole, gates, timeouts=False), whole
        return self._share


class _Enqueuer:
    """One queue for each controller, on that controller's loop. An idle queue holds no task, so none is closed."""

    def __init__(self, source: PolicySource) -> None:
        self._source = source
        self._queues = weakref.WeakKeyDictionary[Any, RetryQueue[tuple[Any, Any], None]]()
        self._tasks: set[asyncio.Task[None]] = set()

    async def take(self, controller: Any, action: Any) -> None:
        if controller not in self._queues:
            own = vars(controller)["_rate_limiter"]
            # `_Children` has the concurrency limit, and a launch is never made twice at once.
            policy = _Share(self._source, lambda role: role not in ("concurrency", "hedge"), limiter=own)
            self._queues[controller] = await RetryQueue(policy, _launch, controller._workers).__aenter__()
        task = asyncio.create_task(self._see_through(controller, action))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def withdraw(self, controller: Any, action: Any) -> None:
        """Take a cancelled action out of its wait. As in the SDK, an enqueue that is on its way is left to finish."""
        if (queue := self._queues.get(controller)) is not None:
            try:
                queue.attempt(_key(action))
            except KeyError:
                queue.cancel(_key(action))

    async def _see_through(self, controller: Any, action: Any) -> None:
        if action.is_started():  # cancelled since it was handed over
            return
        try:
            await self._queues[controller].submit((controller, action), key=_key(action))
        except Exception as error:
            if not action.is_started():  # or else an attempt landed after all, and the watch has seen it
                await _fail(controller, action, error)
        else:
            action.mark_started()  # so that cancelling it aborts it on the server


def _key(action: Any) -> str:
    return f"{action.run_name}/{action.name}"


async def _launch(item: tuple[Any, Any]) -> None:
    controller, action = item
    if action.is_started() or not controller._running:
        raise asyncio.CancelledError  # no longer wanted. A breaker must not take that for a success.
    _has_token.set(True)
    try:
        return await controller._bg_launch(action)  # type: ignore[no-any-return]
    except flyte.errors.BaseRuntimeError as verdict:
        error = verdict.__cause__ or verdict  # the policy judges the RPC's error, not the SDK's opinion of it
    if action.is_started():
        raise asyncio.CancelledError  # meanwhile, so that no retry waits for nothing
    raise error


async def _fail(controller: Any, action: Any, error: Exception) -> None:
    """Fail one action as the SDK would, with the same error codes."""
    gave_up = why(error)
    code = "SlowDownError" if gave_up and gave_up.rule != "fatal" else "RuntimeSystemError"
    reason = error.__notes__[-1] if gave_up else described(error)
    failure = flyte.errors.RuntimeSystemError(code, f"Could not enqueue action {action.name}: {reason}")
    failure.__cause__ = error
    action.set_client_error(failure)
    informer = await controller._informers.get(run_name=action.run_name, parent_action_name=action.parent_action_name)
    if informer:
        await informer.fire_completion_event(action.name)
