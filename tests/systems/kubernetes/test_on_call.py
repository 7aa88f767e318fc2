"""What the example operator shows the person on call, and what they can do about it."""

import contextlib
import json
import socket

import pytest

import holdoff
from holdoff.adapters.kubernetes import key_of
from tests.systems.kubernetes.cluster import Refused, until
from tests.systems.kubernetes.operators import ENDED, state_of
from tests.systems.kubernetes.replica import Controller


def conditions(namespace, name):
    found = namespace.request("GET", f"{namespace.tasks_path}/{name}")["status"]["conditions"]
    return {each["type"] for each in found if each["status"] == "True"}


def reasons(namespace, name, count):
    until(lambda: len(namespace.events(name)) >= count, f"{name} has {count} events")
    return [event["reason"] for event in namespace.events(name)]


def test_events_conditions_a_tasks_own_retries_and_reviving_by_annotation(namespace, node, operators):
    namespace.add_task("task", "exit3", "exit3", "exit3", "exit3", "succeeds", own={"retries": 1})
    namespace.add_task("patient", *["exit3"] * 5, "succeeds", own={"retries": 5})
    theirs = {"type": "Audited", "status": "True"}
    namespace.request("PATCH", f"{namespace.tasks_path}/patient/status", {"status": {"conditions": [theirs]}})
    first = operators.start()
    namespace.kubectl("wait", "--for=condition=Failed", "task/task", "--timeout=90s")
    namespace.kubectl("wait", "--for=condition=Succeeded", "task/patient", "--timeout=90s")
    assert conditions(namespace, "task") == {"Failed", "Finished"}
    assert conditions(namespace, "patient") == {"Succeeded", "Finished", "Audited"}
    assert reasons(namespace, "patient", 5) == ["Retrying"] * 5
    assert reasons(namespace, "task", 2) == ["Retrying", "GaveUp"]
    assert "gave up by rule user" in namespace.kubectl("describe", "task/task").partition("Events:")[2]

    namespace.kubectl("annotate", "task/task", "holdoff/revive=see https://me:hunter2@wiki.invalid")
    assert reasons(namespace, "task", 5)[2:] == ["Revived", "Retrying", "GaveUp"]
    # The annotation is still there, and a restart does not act on it again.
    operators.kill(first)
    operators.start()
    namespace.add_task("control", "succeeds")
    namespace.reaches("control", "done")
    assert (namespace.status("task")["phase"], node.released("task")) == ("gave_up", [1, 2, 3, 4])
    assert "hunter2" not in json.dumps([namespace.status("task"), namespace.events("task")])

    namespace.kubectl("annotate", "--overwrite", "task/task", "holdoff/revive=the input is mended")
    namespace.kubectl("wait", "--for=condition=Succeeded", "task/task", "--timeout=90s")
    entries = state_of(namespace.status("task")).history.entries
    assert [entry.reason for entry in entries if entry.event == "revived"][-1] == "the input is mended"


def test_the_status_says_why_a_task_is_stuck_until_it_is_not(namespace, node, operators):
    def stuck(name, reason):
        until(lambda: namespace.status(name).get("reason") == reason, f"{name} is {reason}")
        assert ("Stuck" in conditions(namespace, name)) == (reason is not None)
        return namespace.status(name)

    namespace.add_task("picky", nodeSelector={"pool": namespace.name})
    namespace.add_task("queued", schedulingGates=[{"name": "example.com/queue"}])
    namespace.add_task("stubborn", "ignores-sigterm")
    operators.start()
    picky = stuck("picky", "Unschedulable")
    assert picky["phase"] == "pending"
    assert "didn't match Pod's node affinity/selector" in picky["message"]
    assert "example.com/queue" in stuck("queued", "SchedulingGated")["message"]
    namespace.request("PATCH", "/api/v1/nodes/node", {"metadata": {"labels": {"pool": namespace.name}}})
    assert "reason" not in namespace.reaches("picky", "running")

    namespace.reaches("stubborn", "running")
    pod = namespace.pod("stubborn")
    namespace.request("DELETE", f"{namespace.pods_path}/{pod['metadata']['name']}")
    assert stuck("stubborn", "Terminating")["phase"] == "running"
    node.finish_deleting(pod)
    namespace.pod("stubborn", 2)
    namespace.reaches("stubborn", "running")
    namespace.end_run("run")
    namespace.reaches("stubborn", "aborted")
    assert stuck("stubborn", "Stopping")["phase"] == "aborted"
    node.finish_deleting(namespace.pod("stubborn", 2))
    assert "(run run has ended)" in stuck("stubborn", None)["message"]


def test_a_task_that_a_gate_holds_says_which(namespace, node, operators):
    namespace.add_task("first")
    operators.start(HOLDOFF_POLICY__TASK__CONCURRENCY__LIMIT="1")
    namespace.reaches("first", "running")
    namespace.add_task("second", "succeeds")
    held = namespace.reaches("second", "held")
    assert (held["reason"], held["message"], held["attempts"]) == ("Held", "held back by the gate concurrency", 0)
    node.end(namespace.pod("first"), 0)
    assert "reason" not in namespace.reaches("second", "done")


def test_a_new_operator_counts_the_live_pods_before_it_launches(namespace, node, operators):
    namespace.add_task("z-running")
    first = operators.start(HOLDOFF_POLICY__TASK__CONCURRENCY__LIMIT="1")
    namespace.reaches("z-running", "running")
    operators.kill(first)
    for name in (names := [f"a-{number}" for number in range(25)]):  # more than its workers, and listed first
        namespace.add_task(name)
    operators.start(HOLDOFF_POLICY__TASK__CONCURRENCY__LIMIT="1")
    for name in names:
        namespace.reaches(name, "held")
    assert len(namespace.pods()) == 1


def test_a_full_quota_is_shown_and_spends_none_of_the_tasks_retries(namespace, node, operators):
    namespace.limit_pods(1)
    namespace.add_task("first")
    operators.start(backoff="200ms")
    namespace.reaches("first", "running")
    namespace.add_task("second", "succeeds", own={"retries": 0})
    until(lambda: len(namespace.events("second")) > 4, "it has been refused five times")
    assert (namespace.status("second")["phase"], namespace.status("second")["reason"]) == ("waiting", "OverQuota")
    node.end(namespace.pod("first"), 0)
    status = namespace.reaches("second", *ENDED)
    assert (status["phase"], status["attempts"], set(state_of(status).tallies)) == ("done", 1, {"throttled"})


def test_a_task_applied_before_its_run_waits_for_it(namespace, node, operators):
    operators.start()
    namespace.add_task("early", run="late")
    until(lambda: namespace.status("early").get("message") == "run late does not exist", "it says why it is held")
    assert namespace.status("early")["phase"] == "held"
    assert node.created("early") == []
    namespace.add_run("late")
    namespace.reaches("early", "running")
    namespace.request("DELETE", f"{namespace.runs_path}/late")
    assert namespace.reaches("early", *ENDED)["message"].endswith("(run late does not exist)")
    assert reasons(namespace, "early", 1) == ["GaveUp"]


def test_a_pod_that_completes_while_the_operator_is_down_has_succeeded_though_its_run_ends(namespace, node, operators):
    namespace.add_task("task")
    first = operators.start()
    namespace.reaches("task", "running")
    operators.kill(first)
    node.end(namespace.pod("task"), 0, "Completed")
    namespace.end_run("run")
    operators.start()
    assert namespace.reaches("task", *ENDED)["phase"] == "done"


def test_a_cleared_status_goes_on_with_the_numbering_and_adopts_no_old_failure(namespace, node, operators):
    namespace.add_task("failed", "exit3", "succeeds", own={"retries": 0})
    namespace.add_task("live", "killed", "runs")
    namespace.add_task("finished", "killed", "succeeds")
    operators.start()
    namespace.reaches("failed", "gave_up")
    namespace.reaches("finished", "done")
    namespace.pod("live", 2)
    namespace.reaches("live", "running")
    until(lambda: not namespace.pod("failed")["metadata"].get("finalizers"), "the failure is counted")
    for name in ("failed", "live", "finished"):
        namespace.request("PATCH", f"{namespace.tasks_path}/{name}/status", {"status": {"holdoff": None}})
    for name, phase in {"failed": "done", "live": "running", "finished": "done"}.items():
        status = namespace.reaches(name, phase, "gave_up")
        assert (status["phase"], status["attempts"], state_of(status).tallies) == (phase, 2, {})
        assert node.created(name) == [1, 2]


@pytest.fixture
def webhook(namespace):
    """One that must pass each pod of the namespace, and whose port refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hook = {
            "name": "down.example.com",
            "clientConfig": {"url": f"https://127.0.0.1:{closed.getsockname()[1]}/"},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        hooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
        namespace.request("POST", hooks, {"metadata": {"name": namespace.name}, "webhooks": [hook]})
        until(lambda: namespace.refusal_of_a_pod() == 500, "the webhook is in force")
        yield f"{hooks}/{namespace.name}"
        with contextlib.suppress(Refused):
            namespace.request("DELETE", f"{hooks}/{namespace.name}")


@pytest.mark.parametrize("policy", ["flyte-backend", "kubernetes-pod"])
def test_a_webhook_that_is_down_for_ten_minutes_costs_no_retry(namespace, node, webhook, replica, policy):
    key = key_of(namespace.add_task("task", "exit3", "exit3", "exit3", "succeeds"))
    controller = Controller(replica(), holdoff.load(env={}).policy(policy))
    refused = controller.work(key, seconds=600).decision
    assert (refused.action, refused.failure.code) == ("retry", "http:500")
    assert "failed calling webhook" in namespace.status("task")["message"]
    namespace.request("DELETE", webhook)
    until(lambda: namespace.refusal_of_a_pod() is None, "pods are accepted")
    state = controller.work(key)
    assert (state.decision.action, state.tallies["user"], node.released("task")) == ("done", 3, [1, 2, 3, 4])
