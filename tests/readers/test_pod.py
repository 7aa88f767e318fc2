"""Pods as the kubelet and the control plane leave them, and what the shipped policies make of each."""

import json
import re
from datetime import UTC, datetime
from types import MappingProxyType, SimpleNamespace

import pytest

import holdoff
from holdoff.readers.pod import read_pod

T0 = 1_700_000_000


def at(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def running(since=10, name="main"):
    return {"name": name, "state": {"running": {"startedAt": at(since)}}}


def waiting(reason, message="", name="main"):
    return {"name": name, "state": {"waiting": {"reason": reason, "message": message}}}


def exited(code, reason="Error", name="main", start=10, end=70, **more):
    ending = {"exitCode": code, "reason": reason, "startedAt": at(start), "finishedAt": at(end), **more}
    return {"name": name, "state": {"terminated": ending}}


def looping(last, reason="CrashLoopBackOff"):
    return {**waiting(reason, name=last["name"]), "lastState": last["state"], "restartCount": 5}


def pod(phase, *containers, init=(), deleted=None, grace=0, disruption=None, disrupted=60, spec=None, **status):
    metadata = {"name": "p", "creationTimestamp": at(0)}
    if deleted is not None:
        metadata |= {"deletionTimestamp": at(deleted + grace), "deletionGracePeriodSeconds": grace}
    if disruption:
        condition = {"type": "DisruptionTarget", "status": "True", "reason": disruption}
        status["conditions"] = [{"type": "Ready", "status": "True"}, {**condition, "lastTransitionTime": at(disrupted)}]
    status |= {"phase": phase, "containerStatuses": list(containers), "initContainerStatuses": list(init)}
    return {"metadata": metadata, "spec": spec, "status": status}


def read(pod, now=1000, **options):
    return read_pod(pod, now=T0 + now, **options)


def chain(failure):
    return " < ".join(link.code for link in failure.chain())


KILL, TERM = "exit:137 < signal:KILL", "exit:143 < signal:TERM"
UNKNOWN = exited(137, "ContainerStatusUnknown", startedAt=None, finishedAt=None)
NO_START = exited(128, "StartError", startedAt="1970-01-01T00:00:00Z", message="executable file not found")
TIMED_OUT = 'failed to resolve reference "r.example/a:1": dial tcp: i/o timeout'
NO_CACHE = "failed to sync configmap cache: timed out waiting for the condition"
HELPER = running(name="helper")
WITH_SIDECAR = {
    "restartPolicy": "Never",
    "initContainers": [{"name": "sidecar", "restartPolicy": "Always"}, {"name": "fetch"}],
}
NOT_YET = waiting("PodInitializing")
OVER_STORAGE_LIMIT = [
    'Container main exceeded its local ephemeral storage limit "1Gi". ',
    "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi. ",
    'Usage of EmptyDir volume "scratch" exceeds the limit "1Gi". ',
]

# The pod, its chain, and its kind in both flyte-backend and kubernetes-pod.
FAILED = [
    (pod("Failed", exited(3)), "exit:3", "user"),
    (pod("Failed", exited(255)), "exit:255", "user"),
    (pod("Failed", exited(-1073741819)), "exit:3221225477", "user"),
    (pod("Failed", exited(139)), "exit:139 < signal:SEGV", "user"),
    (pod("Failed", exited(1, signal=6)), "exit:1 < signal:ABRT", "user"),
    (pod("Failed", NO_START), "exit:128", "user"),
    (pod("Failed", exited(137)), KILL, "system"),
    (pod("Failed", exited(137, "OOMKilled")), f"pod:OOMKilled < {KILL}", "user"),
    (pod("Failed", exited(1, "OOMKilled")), "pod:OOMKilled < exit:1", "user"),
    (pod("Failed"), "pod:Failed", "system"),
    (pod("Pending", deleted=5), "pod:Deleted", "system"),
    (pod("Running", running(), deleted=60), "pod:Deleted", "system"),
    (pod("Failed", UNKNOWN, deleted=60), "pod:Deleted", "system"),
    (pod("Failed", exited(143), deleted=60, grace=30), f"pod:Deleted < {TERM}", "system"),
    (pod("Failed", exited(143), deleted=72), f"pod:Deleted < {TERM}", "system"),
    (pod("Failed", running(), disruption="DeletionByPodGC", deleted=60), "pod:DeletionByPodGC", "preempted"),
    *(
        (pod("Failed", exited(137), deleted=60, disruption=reason), f"pod:{reason} < {KILL}", "preempted")
        for reason in ("PreemptionByScheduler", "EvictionByEvictionAPI", "DeletionByTaintManager", "SpotReclaimed")
    ),
    (
        pod("Failed", exited(137), reason="Evicted", disruption="TerminationByKubelet"),
        f"pod:TerminationByKubelet < pod:Evicted < {KILL}",
        "preempted",
    ),
    *(
        (pod("Failed", reason=reason), f"pod:{reason}", "system")
        for reason in ("Evicted", "Shutdown", "Terminated", "NodeShutdown", "NodeAffinity", "OutOfcpu")
    ),
    (pod("Failed", exited(143), reason="DeadlineExceeded"), f"pod:DeadlineExceeded < {TERM}", "user"),
    # Removed long after it had failed by itself.
    (pod("Failed", exited(3), deleted=500), "exit:3", "user"),
    (pod("Failed", exited(3), deleted=500, disruption="EvictionByEvictionAPI", disrupted=500), "exit:3", "user"),
    (pod("Pending", waiting("InvalidImageName")), "pod:InvalidImageName", "fatal"),
    (pod("Pending", waiting("ErrImageNeverPull")), "pod:ErrImageNeverPull", "fatal"),
    (pod("Pending", waiting("CreateContainerConfigError")), "pod:CreateContainerConfigError", "fatal"),
    (pod("Pending", waiting("ErrImagePull", "manifest unknown")), "pod:ImageNotFound", "user"),
    (pod("Pending", waiting("ErrImagePull", "401 Unauthorized")), "pod:ErrImagePull", "user"),
    (pod("Pending", init=[waiting("ImagePullBackOff")]), "pod:ImagePullBackOff", "user"),
    *(
        (pod("Pending", waiting(reason)), f"pod:{reason}", "user")
        for reason in ("CreateContainerError", "RunContainerError", "PostStartHookError")
    ),
    *(
        (pod("Pending", waiting(reason)), f"pod:{reason}", "system")
        for reason in ("PreCreateHookError", "PreStartHookError", "ImageInspectError", "SignatureValidationFailed")
    ),
    (pod("Pending", waiting("RegistryUnavailable")), "pod:RegistryUnavailable", "system"),
    # The registry, the node or its runtime is at fault.
    *(
        (pod("Pending", waiting("ErrImagePull", message)), "pod:RegistryUnavailable < pod:ErrImagePull", "system")
        for message in (TIMED_OUT, "toomanyrequests: slow down", "503 Service Unavailable", "pull QPS exceeded")
    ),
    *(
        (pod("Pending", waiting(reason, message)), f"pod:NodeError < pod:{reason}", "system")
        for reason, message in [
            ("CreateContainerConfigError", NO_CACHE),
            ("CreateContainerError", "context deadline exceeded"),
            ("ErrImagePull", "failed to extract layer: write /var/lib/a: no space left on device"),
        ]
    ),
    (pod("Failed", exited(255, "Unknown")), "pod:ContainerLost < exit:255", "system"),
    (pod("Failed", exited(143)), TERM, "system"),
    (
        pod("Failed", reason="Evicted", message="The node was low on resource: ephemeral-storage. "),
        "pod:Evicted",
        "system",
    ),
    # It passed its own limits, even if it was then removed.
    *(
        (
            pod("Failed", reason="Evicted", message=message, deleted=deleted),
            "pod:StorageLimitExceeded < pod:Evicted",
            "user",
        )
        for message in OVER_STORAGE_LIMIT
        for deleted in (None, 500)
    ),
    (pod("Failed", running(), reason="DeadlineExceeded", deleted=500), "pod:DeadlineExceeded", "user"),
    (pod("Succeeded", exited(0, "OOMKilled")), "pod:OOMKilled", "user"),
    # It cannot succeed, whatever its phase says.
    (pod("Running", exited(1), HELPER), "exit:1", "user"),
    (pod("Running", exited(1), HELPER, spec={"restartPolicy": "Never"}), "exit:1", "user"),
    (
        pod(
            "Running",
            exited(1),
            HELPER,
            spec={"restartPolicy": "Always", "containers": [{"name": "main", "restartPolicy": "Never"}]},
        ),
        "exit:1",
        "user",
    ),
    (pod("Running", exited(137, "OOMKilled"), HELPER), f"pod:OOMKilled < {KILL}", "user"),
    (pod("Running", UNKNOWN, HELPER), "pod:Failed", "system"),
    (pod("Running", exited(1), init=[running(name="sidecar")], spec=WITH_SIDECAR), "exit:1", "user"),
    (pod("Pending", exited(1), waiting("ContainerCreating", name="helper")), "exit:1", "user"),
    (
        pod("Pending", NOT_YET, init=[running(name="sidecar"), exited(2, name="fetch")], spec=WITH_SIDECAR),
        "exit:2",
        "user",
    ),
    (
        pod("Running", exited(143), HELPER, deleted=60, grace=3600, disruption="EvictionByEvictionAPI"),
        f"pod:EvictionByEvictionAPI < {TERM}",
        "preempted",
    ),
    # Its helper ran on until a drain, long after it had failed.
    (
        pod(
            "Failed",
            exited(1),
            exited(143, name="helper", end=900),
            deleted=890,
            disruption="EvictionByEvictionAPI",
            disrupted=890,
        ),
        "exit:1",
        "user",
    ),
    # A sidecar that never comes up keeps the rest from starting.
    (
        pod("Pending", NOT_YET, init=[looping(exited(1, name="sidecar", end=990))], spec=WITH_SIDECAR),
        "pod:CrashLoopBackOff < exit:1",
        "system",
    ),
    (
        pod("Pending", NOT_YET, init=[looping(exited(137, "OOMKilled", "sidecar"))], spec=WITH_SIDECAR),
        f"pod:OOMKilled < {KILL}",
        "user",
    ),
    (pod("Failed", looping(exited(3)), reason="Evicted"), "pod:Evicted < exit:3", "system"),
]


@pytest.fixture(scope="module")
def tables():
    return [holdoff.load(env={}).policy(name).classify for name in ("flyte-backend", "kubernetes-pod")]


@pytest.mark.parametrize(("body", "expected", "kind"), FAILED, ids=[row[1] for row in FAILED])
def test_a_failed_pod_gives_its_chain_and_the_shipped_policies_know_it(tables, body, expected, kind):
    failure = read(body)
    assert chain(failure) == expected
    assert [table.kind(failure) for table in tables] == [kind, kind]


def test_pods_from_public_reports_get_their_kinds(tables, shared):
    cases = {path.stem: json.loads(path.read_text()) for path in (shared / "pods").glob("*.json")}
    assert len(cases) >= 21
    failures = {
        name: read_pod(case["pod"], now=datetime.fromisoformat(case["now"]).timestamp()) for name, case in cases.items()
    }
    for table in tables:
        kinds = {name: failure and table.kind(failure) for name, failure in failures.items()}
        assert kinds == {name: case["kind"] for name, case in cases.items()}


@pytest.mark.parametrize("condition", ["DisruptionTarget", "TerminationTarget"])
@pytest.mark.parametrize("reason", ["WorkloadEvictedDueToPreempted", "Rebalanced", None])
def test_any_disruption_is_a_preemption(tables, condition, reason):
    conditions = [{"type": condition, "status": "True", "reason": reason, "message": "to make room"}]
    failure = read(pod("Failed", exited(1), deleted=60, conditions=conditions))
    assert (failure.code, failure.message) == (f"pod:{reason or 'Disrupted'}", "disruption target: to make room")
    assert [table.kind(failure) for table in tables] == ["preempted", "preempted"]


def test_a_policy_that_names_only_kubernetes_reason_still_matches():
    table = holdoff.Classify(system="pod:ErrImagePull ~ timeout", preempted="pod:Evicted", user="exit:*")
    assert table.kind(read(pod("Pending", waiting("ErrImagePull", TIMED_OUT)))) == "system"
    assert table.kind(read(pod("Failed", reason="Evicted", message=OVER_STORAGE_LIMIT[0]))) == "preempted"
    assert table.kind(read(pod("Failed", exited(255, "Unknown")))) == "user"


@pytest.mark.parametrize(
    "body",
    [
        {"metadata": {"name": "p"}},
        pod("Pending"),
        pod("Pending", waiting("ContainerCreating")),
        pod("Running", running()),
        pod("Unknown", running()),
        pod("Running", exited(0, "Completed"), HELPER),
        # The kubelet restarts these.
        pod("Running", exited(1), HELPER, spec={"restartPolicy": "OnFailure"}),
        pod("Running", looping(exited(137, "OOMKilled")), spec={"restartPolicy": "Always"}),
        pod("Pending", NOT_YET, init=[looping(exited(1, name="fetch"))], spec={"restartPolicy": "OnFailure"}),
        pod("Running", {**exited(1), "restartCount": 2}, HELPER),
        pod("Running", exited(1), HELPER, spec={"containers": [{"name": "main", "restartPolicy": "OnFailure"}]}),
        pod(
            "Running",
            exited(1),
            HELPER,
            spec={"containers": [{"name": "main", "restartPolicyRules": [{"action": "Restart"}]}]},
        ),
        pod("Running", exited(137, "RestartingAllContainers"), HELPER),
        pod("Pending", NOT_YET, init=[exited(1, name="sidecar")], spec=WITH_SIDECAR),
        # A sidecar's trouble does not decide how the pod ends.
        pod("Running", running(), init=[exited(1, name="sidecar")]),
        pod("Running", running(), init=[looping(exited(137, "OOMKilled", "sidecar"))], spec=WITH_SIDECAR),
        pod("Running", running(), init=[looping(exited(1, name="sidecar"), "ErrImagePull")], spec=WITH_SIDECAR),
        pod("Succeeded", exited(0, "Completed"), init=[exited(137, "OOMKilled", "sidecar")]),
        pod("Running", running(), disruption="PreemptionByScheduler"),
        pod("Running", running(), deleted=60, grace=30, disruption="EvictionByEvictionAPI"),
        pod("Succeeded", exited(0, "Completed")),
        pod("Succeeded", exited(0, "Completed"), deleted=80, disruption="EvictionByEvictionAPI"),
    ],
)
def test_a_pod_that_has_succeeded_or_may_yet_is_no_failure(body):
    assert read(body) is None


def test_a_disruption_that_was_called_off_excuses_nothing():
    body = pod("Failed", exited(3), disruption="PreemptionByScheduler")
    body["status"]["conditions"][1]["status"] = "False"
    assert chain(read(body)) == "exit:3"


@pytest.mark.parametrize(
    ("message", "is_missing"),
    [
        ('rpc error: code = NotFound desc = failed to pull and unpack image "r.example/a:1"', True),
        ('failed to resolve reference "r.example/a:1": r.example/a:1: not found', True),
        ('Back-off pulling image "a": ErrImagePull: reading manifest 1 in r.example/a: manifest unknown', True),
        (TIMED_OUT, False),
        ("429 Too Many Requests - Server message: toomanyrequests", False),
        ("failed to extract layer: failed to get reader from content store: content digest sha256:1: not found", False),
    ],
)
def test_a_missing_image_fails_at_once_and_another_pull_error_does_not(message, is_missing):
    assert (read(pod("Pending", waiting("ImagePullBackOff", message)), now=1) is not None) == is_missing


def test_patience_runs_from_when_the_container_could_have_started():
    stuck = waiting("ErrImagePull", TIMED_OUT)
    for body, since in [
        (pod("Pending", stuck), 0),
        (pod("Pending", stuck, startTime=at(3600)), 3600),
        (pod("Pending", stuck, init=[exited(0, "Completed", "fetch", end=7200)], startTime=at(1)), 7200),
    ]:
        assert read(body, now=since + 179) is None
        assert read(body, now=since + 180).message == TIMED_OUT
        assert read(body, now=since + 180, patience="10m") is None


def test_a_node_that_stumbles_after_a_long_pull_gets_five_times_the_patience():
    body = pod("Pending", waiting("CreateContainerConfigError", NO_CACHE))
    assert read(body, now=899) is None
    assert read(body, now=900).code == "pod:NodeError"


def test_a_sidecars_restarts_do_not_renew_the_patience():
    flapping = {**running(since=170, name="proxy"), "restartCount": 4}
    body = pod("Pending", NOT_YET, init=[flapping, looping(exited(1, name="sidecar", end=170))])
    assert read(body, now=179) is None
    assert read(body, now=180).where == "p/sidecar"


def test_once_nothing_runs_the_kubelet_has_a_moment_to_say_why():
    assert read(pod("Running", exited(1, end=70), HELPER), now=70).code == "exit:1"
    assert read(pod("Running", exited(1, end=70)), now=99) is None
    assert read(pod("Running", exited(1, end=70)), now=100).code == "exit:1"


def test_the_time_is_the_clocks_by_default(clock):
    body = pod("Pending", waiting("ErrImagePull"))
    body["metadata"]["creationTimestamp"] = datetime.fromtimestamp(clock.utc(), UTC)
    assert read_pod(body) is None
    clock.advance(181)
    assert read_pod(body).code == "pod:ErrImagePull"


@pytest.mark.parametrize(
    ("body", "ran_for"),
    [
        (pod("Failed", exited(3)), 60),
        (pod("Failed", exited(3, start=10, end=10)), 0),
        (pod("Running", exited(3), HELPER), 60),
        (pod("Failed", exited(3), exited(0, "Completed", "helper", end=900)), 60),
        (pod("Running", running(since=10), deleted=40), 30),
        (pod("Running", running(since=50), deleted=40), 0),  # two clocks
        (pod("Pending", deleted=40), None),
        (pod("Failed", NO_START), None),
        (pod("Failed", UNKNOWN, deleted=40), None),
        (pod("Failed", waiting("PodInitializing"), init=[exited(1, name="fetch")]), None),
        (pod("Pending", running(name="proxy"), waiting("ContainerCreating"), deleted=40), None),
    ],
)
def test_only_a_pod_whose_main_containers_all_started_has_run(body, ran_for):
    assert read(body).ran_for == ran_for


def test_the_container_that_failed_first_is_blamed_and_a_sidecar_last():
    containers = exited(0, "Completed", "done", end=20), exited(143, name="late", end=80), exited(3, message="no input")
    failure = read(pod("Failed", *containers, init=[exited(1, name="sidecar", end=30)]))
    assert str(failure) == "exit:3 in p/main (no input)"
    assert read(pod("Failed", UNKNOWN, init=[exited(1, name="fetch")])).where == "p/fetch"


def test_of_two_containers_that_end_in_one_second_the_one_out_of_memory_is_blamed():
    hungry = exited(137, "OOMKilled", "hungry")
    for body in (
        pod("Failed", exited(1), hungry),
        pod("Failed", hungry, exited(1)),
        pod("Failed", exited(1), init=[hungry]),
    ):
        assert (read(body).code, read(body).cause.where) == ("pod:OOMKilled", "p/hungry")
    assert read(pod("Failed", hungry, exited(1, end=69))).code == "exit:1"


def respelt(value, build):
    """As a client has it: snake case, and times as datetimes."""
    if isinstance(value, dict):
        return build({re.sub("([A-Z])", r"_\1", key).lower(): respelt(item, build) for key, item in value.items()})
    if isinstance(value, list):
        return [respelt(item, build) for item in value]
    return datetime.fromisoformat(value) if re.fullmatch(r"\d{4}-.*Z", str(value)) else value


@pytest.mark.parametrize("build", [MappingProxyType, lambda fields: SimpleNamespace(**fields)], ids=["dict", "model"])
def test_a_clients_model_reads_the_same(build):
    for body, *_ in FAILED:
        assert read(respelt(body, build)) == read(body)


@pytest.mark.parametrize("wrong", [None, "pod", {}, [pod("Failed")], {"type": "ADDED", "object": pod("Failed")}])
def test_what_is_not_a_pod_is_refused(wrong):
    with pytest.raises(TypeError, match="is not a pod"):
        read_pod(wrong)


@pytest.mark.parametrize(
    ("user", "kind"),
    [
        ("pod:Evicted ~ ephemeral", "user"),
        ("pod:Evicted", "user"),
        ("pod:Evicted ~ emptyDir", "system"),
        ("pod:StorageLimitExceeded", "user"),
    ],
)
def test_a_pattern_for_kubernetes_own_reason_beats_a_wildcard_on_the_narrower_code(user, kind):
    message = "Pod ephemeral local storage usage exceeds the total limit of containers 1Gi."
    failure = read(pod("Failed", reason="Evicted", message=message))
    assert holdoff.Classify(system="pod:*", user=user).kind(failure) == kind


def test_a_pattern_for_the_narrower_code_beats_one_for_the_reason():
    failure = read(pod("Pending", waiting("ErrImagePull", "429 Too Many Requests")))
    assert holdoff.Classify(system="pod:RegistryUnavailable", fatal="pod:ErrImagePull").kind(failure) == "system"
    assert holdoff.Classify(system="pod:*", fatal="pod:ErrImagePull").kind(failure) == "fatal"


def test_a_failure_names_the_node():
    for body in (pod("Failed", exited(137, "OOMKilled")), pod("Pending", waiting("InvalidImageName"))):
        assert read({**body, "spec": {"nodeName": "node-b"}}).place == "node-b"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (pod("Pending", waiting("ContainerCreating")), "pod:ContainerCreating"),
        (pod("Pending", NOT_YET, init=[waiting("PodInitializing", name="fetch")]), "pod:PodInitializing"),
        (pod("Pending", NOT_YET, init=[running(0, name="fetch")]), None),
    ],
)
def test_a_container_has_an_hour_to_be_created_or_its_patience_if_that_is_longer(body, code):
    assert read(body, now=3599, patience=0) is read(body, now=7199, patience="2h") is None
    assert getattr(read(body, now=3600), "code", None) == code
