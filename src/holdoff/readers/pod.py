"""Why a pod failed: what Kubernetes did to it, and under that, how its container ended."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import attrs

from holdoff import clock
from holdoff.core import codes, values
from holdoff.core.failure import Failure

# Why a container waits. The kubelet tries again for ever in every case, so the pod's phase never says Failed.
_PERMANENT = ("InvalidImageName", "ErrImageNeverPull")
_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff")
_TRANSIENT = (
    *_PULL_ERRORS, "ImageInspectError", "RegistryUnavailable", "SignatureValidationFailed",
    "CreateContainerConfigError", "CreateContainerError",
)  # fmt: skip
_NO_SUCH_IMAGE = re.compile(r"code = NotFound|manifest unknown|name unknown|\": \S+: not found")

# A pod taken away this long after it failed was only tidied up. Closer than that, the times cannot tell which came
# first: they are from two clocks, and the kubelet's own last delete may move the deletion time past the exit.
_CLEANUP_AFTER_SECONDS = 60


def read_pod(pod: Any, *, patience: values.Duration = 180, now: float | None = None) -> Failure | None:
    """Why a pod has failed, or None if it has succeeded or may yet. `pod` is a mapping or a client's model.

    A container that cannot start for a reason that may pass, such as a pull error, is given `patience`.
    A pod that is being deleted has not failed until its containers have stopped, or the deletion is forced.
    """
    if _get(pod, "metadata") is None and _get(pod, "status") is None:
        raise TypeError(f"{values.shown(pod)} is not a pod: it has no metadata and no status")
    patience = values.named("patience", values.duration)(patience)
    phase, deleted = _get(pod, "status", "phase"), _deleted_at(pod)
    if phase == "Succeeded":
        return None
    if phase != "Failed" and deleted is None:
        return _start_failure(pod, patience, clock.current.utc() if now is None else now)
    if phase != "Failed" and _get(pod, "metadata", "deletionGracePeriodSeconds"):
        return None

    own = _own_failure(pod)
    failure = _disruption(pod, own) or own or Failure("pod:Failed", where=_name(pod))
    return attrs.evolve(failure, ran_for=_ran_for(pod))


def _start_failure(pod: Any, patience: float, now: float) -> Failure | None:
    """The failure of a container that cannot start, or None while it may yet."""
    # Containers start in turn, so one has been waiting only since the last of the others moved.
    moves = [_time(pod, "metadata", "creationTimestamp"), _time(pod, "status", "startTime")]
    moves += [_finished_at(container) or _started_at(container) for container in _containers(pod)]
    waited = now - max(filter(None, moves), default=now)
    for container in _containers(pod):
        reason, message = (_get(container, "state", "waiting", field) or "" for field in ("reason", "message"))
        if reason in _PULL_ERRORS and _NO_SUCH_IMAGE.search(message):
            return Failure("pod:ImageNotFound", message, where=_name(pod, container))
        if reason in _PERMANENT or (reason in _TRANSIENT and waited >= patience):
            return Failure(f"pod:{reason}", message, where=_name(pod, container))
    return None


def _disruption(pod: Any, cause: Failure | None) -> Failure | None:
    """The failure of a pod that was evicted, preempted or deleted, unless that only cleaned up after `cause`."""
    code, message, at = "pod:Deleted", "", _deleted_at(pod)
    for condition in _get(pod, "status", "conditions") or ():
        if _get(condition, "type") == "DisruptionTarget" and _get(condition, "status") == "True":
            code, message = f"pod:{_get(condition, 'reason') or 'Disrupted'}", _get(condition, "message") or ""
            at = _time(condition, "lastTransitionTime") or 0.0
    ended = _ended_at(pod)
    if at is None or (cause and ended and at > ended + _CLEANUP_AFTER_SECONDS):
        return None
    return Failure(code, message, where=_name(pod), cause=cause)


def _own_failure(pod: Any) -> Failure | None:
    """The failure that the pod's node reports, if any."""
    # ContainerStatusUnknown comes with a made-up exit code of 137.
    failed = [
        container
        for container in _containers(pod)
        if _terminated(container, "exitCode") and _terminated(container, "reason") != "ContainerStatusUnknown"
    ]
    # The first to fail brought the others down. Sidecars are listed with the init containers, and are blamed last.
    main = _main_containers(pod)
    failed.sort(key=lambda container: (container not in main, _finished_at(container) or 0.0))
    cause = _exit(pod, failed[0]) if failed else None
    if reason := _get(pod, "status", "reason"):
        return Failure(f"pod:{reason}", _get(pod, "status", "message") or "", where=_name(pod), cause=cause)
    return cause


def _exit(pod: Any, container: Any) -> Failure:
    status, where = _terminated(container, "exitCode"), _name(pod, container)
    signal = _terminated(container, "signal") or status - 128  # how container runtimes report a kill
    kill = Failure(f"signal:{codes.SIGNALS[signal - 1]}") if 0 < signal <= len(codes.SIGNALS) else None
    # Windows exit codes are unsigned, and the API's field is not.
    failure = Failure(f"exit:{status % 2**32}", _terminated(container, "message") or "", where=where, cause=kill)
    if _terminated(container, "reason") == "OOMKilled":
        return Failure("pod:OOMKilled", where=_name(pod), cause=failure)
    return failure


def _ran_for(pod: Any) -> float | None:
    """How long the pod ran. None unless all its main containers started, which is what phase Running means."""
    starts = [_started_at(container) for container in _main_containers(pod)]
    end = _ended_at(pod) or _deleted_at(pod)
    if not starts or not all(starts) or end is None:
        return None
    return max(0.0, end - max(filter(None, starts)))


def _ended_at(pod: Any) -> float | None:
    if any(_get(container, "state", "running") for container in _containers(pod)):
        return None
    return max(filter(None, map(_finished_at, _containers(pod))), default=None)


def _deleted_at(pod: Any) -> float | None:
    deadline = _time(pod, "metadata", "deletionTimestamp")
    return None if deadline is None else deadline - (_get(pod, "metadata", "deletionGracePeriodSeconds") or 0)


def _started_at(container: Any) -> float | None:
    if _terminated(container, "reason") in ("StartError", "ContainerCannotRun"):
        return None
    return _time(container, "state", "running", "startedAt") or _time(container, "state", "terminated", "startedAt")


def _finished_at(container: Any) -> float | None:
    return _time(container, "state", "terminated", "finishedAt")


def _terminated(container: Any, field: str) -> Any:
    return _get(container, "state", "terminated", field)


def _main_containers(pod: Any) -> list[Any]:
    return list(_get(pod, "status", "containerStatuses") or ())


def _containers(pod: Any) -> list[Any]:
    return [*(_get(pod, "status", "initContainerStatuses") or ()), *_main_containers(pod)]


def _name(pod: Any, container: Any = None) -> str:
    return "/".join(filter(None, (_get(pod, "metadata", "name"), _get(container, "name"))))


def _time(thing: Any, *path: str) -> float | None:
    if not (value := _get(thing, *path)):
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
