"""The fields of a pod that tell of its failure, the same from the API's JSON and from a client's model."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from holdoff.core import values

# Kubernetes' own condition, and the one that Kueue sets instead.
_DISRUPTIONS = ("DisruptionTarget", "TerminationTarget")


@attrs.frozen
class Container:
    """One container. Its exit is the last one, also while it waits to be restarted."""

    name: str
    is_init: bool  # sidecars are init containers too
    restarts: bool  # the kubelet starts it again after a failure
    has_restarted: bool
    is_running: bool
    waiting_reason: str
    waiting_message: str
    exit_code: int | None
    exit_signal: int | None
    exit_reason: str
    exit_message: str
    started_at: float | None
    finished_at: float | None


@attrs.frozen
class Disruption:
    reason: str
    message: str
    at: float | None


@attrs.frozen
class Pod:
    name: str
    node: str
    phase: str
    reason: str
    message: str
    restarts: bool  # its restartPolicy is not Never
    containers: tuple[Container, ...]
    disruption: Disruption | None
    pending_since: float | None
    deleted_at: float | None
    in_grace_period: bool
    stop_by: float | None  # when its grace period ends
    unanswered_since: float | None  # when it was given to a node that has said nothing of it yet
    written_off_at: float | None  # when the control plane, and not its node, marked it as not ready

    @property
    def main_containers(self) -> list[Container]:
        return [container for container in self.containers if not container.is_init]


def parse_pod(pod: Any) -> Pod:
    """Read a pod. With no spec it is taken to have `restartPolicy: Never`, except in containers that have restarted."""
    metadata, spec, status = _get(pod, "metadata"), _get(pod, "spec"), _get(pod, "status")
    if metadata is None and status is None:
        raise TypeError(f"{values.shown(pod)} is not a pod: it has no metadata and no status")
    main = [_container(each, spec, is_init=False) for each in _get(status, "containerStatuses") or ()]
    init = [_container(each, spec, is_init=True) for each in _get(status, "initContainerStatuses") or ()]
    if any(container.started_at or container.finished_at for container in main):
        # Initialization is over, so any of these that is still at work is a sidecar.
        init = [attrs.evolve(container, restarts=True) for container in init]
    deadline, grace = _time(metadata, "deletionTimestamp"), _get(metadata, "deletionGracePeriodSeconds") or 0
    return Pod(
        name=_text(metadata, "name"),
        node=_text(spec, "nodeName"),
        phase=_text(status, "phase"),
        reason=_text(status, "reason"),
        message=_text(status, "message"),
        restarts=_get(spec, "restartPolicy") not in (None, "Never"),
        containers=(*init, *main),
        disruption=_disruption(status),
        pending_since=_time(status, "startTime") or _time(metadata, "creationTimestamp"),
        deleted_at=None if deadline is None else deadline - grace,
        in_grace_period=bool(grace),
        stop_by=deadline,
        unanswered_since=None if main or init or _get(status, "startTime") else _scheduled_at(status),
        written_off_at=_written_off_at(status) if any(each.is_running for each in main) else None,
    )


def _container(status: Any, pod_spec: Any, *, is_init: bool) -> Container:
    name, state, last = _text(status, "name"), _get(status, "state"), _get(status, "lastState", "terminated")
    waiting, running = _get(state, "waiting"), _get(state, "running")
    ending = _get(state, "terminated") or (last if waiting else None)
    has_restarted = bool(_get(status, "restartCount")) or _get(waiting, "reason") == "CrashLoopBackOff"
    specs = _get(pod_spec, "initContainers" if is_init else "containers") or ()
    spec = next((each for each in specs if _get(each, "name") == name), None)
    policy = _get(spec, "restartPolicy") or _get(pod_spec, "restartPolicy")
    may_restart = policy not in (None, "Never") or bool(_get(spec, "restartPolicyRules"))
    never_started = _get(ending, "reason") in ("StartError", "ContainerCannotRun")
    return Container(
        name=name,
        is_init=is_init,
        restarts=may_restart or (spec is None and has_restarted),
        has_restarted=has_restarted,
        is_running=running is not None,
        waiting_reason=_text(waiting, "reason"),
        waiting_message=_text(waiting, "message"),
        exit_code=_get(ending, "exitCode"),
        exit_signal=_get(ending, "signal"),
        exit_reason=_text(ending, "reason"),
        exit_message=_text(ending, "message"),
        started_at=None if never_started else _time(running or ending, "startedAt"),
        finished_at=_time(ending, "finishedAt"),
    )


def _disruption(status: Any) -> Disruption | None:
    for condition in _get(status, "conditions") or ():
        if _get(condition, "type") in _DISRUPTIONS and _get(condition, "status") == "True":
            at = _time(condition, "lastTransitionTime")
            return Disruption(_text(condition, "reason"), _text(condition, "message"), at)
    return None


def _scheduled_at(status: Any) -> float | None:
    scheduled = _condition(status, "PodScheduled")
    return _time(scheduled, "lastTransitionTime") if _get(scheduled, "status") == "True" else None


def _written_off_at(status: Any) -> float | None:
    """The node controller changes only the status of `Ready`. A kubelet gives a reason, and sets `ContainersReady`."""
    ready, containers_ready = _condition(status, "Ready"), _condition(status, "ContainersReady")
    if _get(ready, "status") != "False" or _get(ready, "reason") or _get(containers_ready, "status") == "False":
        return None
    return _time(ready, "lastTransitionTime")


def _condition(status: Any, name: str) -> Any:
    return next((each for each in _get(status, "conditions") or () if _get(each, "type") == name), None)


def _text(thing: Any, name: str) -> str:
    return str(_get(thing, name) or "")


def _time(thing: Any, name: str) -> float | None:
    if not (value := _get(thing, name)):
        return None
    moment = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds if seconds > 0 else None  # runtimes write 1970 for "never"


def _get(thing: Any, *path: str) -> Any:
    """A nested field, named as in the API. Models, and their `to_dict()`, spell it in snake case."""
    for name in path:
        if thing is None:
            break
        snake = re.sub("[A-Z]", r"_\g<0>", name).lower()
        thing = thing.get(name, thing.get(snake)) if isinstance(thing, Mapping) else getattr(thing, snake, None)
    return thing
