"""How an attempt stands, read from its pods. In a gang, the first real failure is blamed."""

import math

import attrs

from holdoff.adapters.kubernetes.api import Json, is_deleted
from holdoff.adapters.kubernetes.pods import attempt_of, follows, has_ended, is_gated, member_of, phase_of, size_of
from holdoff.core.failure import Failure
from holdoff.drivers.reconciler.ports import Observation
from holdoff.readers.pod import read_pod
from holdoff.readers.pod_status import parse_pod

# Each node reports in its own time, so a crash can be heard of before the failure that caused it.
_SETTLE_SECONDS = 5
_ROUTINE_WAITS = ("", "ContainerCreating", "PodInitializing")


def members_of(pods: list[Json], attempt: int) -> list[Json] | None:
    """The attempt's pods in order, or None unless all of them are there."""
    found = sorted((pod for pod in pods if attempt_of(pod) == attempt), key=member_of)
    if not found or member_of(first := found[0]):
        return None
    members = [first, *(pod for pod in found if follows(first, pod))]
    return members if len(members) == size_of(first) else None


def observation(members: list[Json], patience: float, now: float) -> Observation | None:
    failures = [read_pod(pod, patience=patience, now=now) for pod in members]
    if any(failures) and (failure := failures[0] if len(members) == 1 else _blame(members, failures, now)):
        return Observation("failed", failure)
    if any(map(is_gated, members)):
        return None  # a late replica's copy of a pod that has vanished: the launched one had no gate
    if not any(failures) and all(phase_of(pod) == "Succeeded" for pod in members):
        return Observation("succeeded")
    obstacle = next(filter(None, map(_obstacle, members)), None)
    return Observation("running" if all(map(_has_started, members)) else "pending", obstacle=obstacle)


def _blame(members: list[Json], failures: list[Failure | None], now: float) -> Failure | None:
    """The failure that came first in a gang. None while a member may yet report an earlier one."""
    suspects = []
    for pod, known in zip(members, failures, strict=True):
        onset = _onset(pod)
        # A pod that is being preempted still runs, while its peers are already dying of it.
        is_doomed = onset < math.inf and not has_ended(pod)
        if failure := known or (read_pod(_as_failed(pod), now=now) if is_doomed else None):
            # A pod that was refused by its node, or never started, is not the victim of another's crash.
            is_first = onset == math.inf and not _has_started(pod)
            suspects.append((0.0 if is_first else onset, _suspicion(failure), failure))
    onset, _, failure = min(suspects, key=lambda suspect: suspect[:2])
    if failure.code.startswith("exit:") and abs(now - onset) < _SETTLE_SECONDS and not all(map(has_ended, members)):
        return None
    # A gang has made progress only if all of it ran.
    return failure if all(map(_has_started, members)) else attrs.evolve(failure, ran_for=None)


def _onset(body: Json) -> float:
    """When the pod's trouble began. Infinite if it has none, or the pod does not say."""
    pod = parse_pod(body)
    crashed = (each for each in pod.containers if each.exit_code or each.exit_reason == "OOMKilled")
    times = [each.finished_at for each in crashed if not each.restarts]
    times += [pod.deleted_at, pod.disruption.at if pod.disruption else None]
    return min(filter(None, times), default=math.inf)


def _suspicion(failure: Failure) -> int:
    """Rank failures of the same second, since times are no finer: a `pod:` failure, then a kill, then any other."""
    return 0 if failure.code.startswith("pod:") else 1 if failure.code == "exit:137" else 2


def _as_failed(pod: Json) -> Json:
    return {**pod, "status": {**pod["status"], "phase": "Failed"}}


def _has_started(pod: Json) -> bool:
    if phase_of(pod) != "Failed":
        return phase_of(pod) in ("Running", "Succeeded")
    containers = parse_pod(pod).main_containers
    return bool(containers) and all(each.started_at for each in containers)


def _obstacle(pod: Json) -> Failure | None:
    name = pod["metadata"]["name"]
    if is_deleted(pod) and not has_ended(pod):
        return Failure("pod:Terminating", "it is deleted, and has not stopped yet", where=name)
    if phase_of(pod) != "Pending":
        return None
    if gates := pod["spec"].get("schedulingGates"):
        return Failure("pod:SchedulingGated", f"it waits for {', '.join(gate['name'] for gate in gates)}", where=name)
    for condition in pod["status"].get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            return Failure("pod:Unschedulable", condition.get("message", ""), where=name)
    for container in parse_pod(pod).containers:
        if container.waiting_reason not in _ROUTINE_WAITS:
            return Failure(f"pod:{container.waiting_reason}", container.waiting_message, where=name)
    return None
