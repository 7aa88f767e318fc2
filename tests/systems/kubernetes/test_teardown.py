"""Deleting things strands no finalizer, with the real garbage collector and namespace controller."""

import json
import subprocess
import sys

import pytest

from holdoff.adapters.kubernetes import key_of
from tests.systems.kubernetes.cluster import EXAMPLE, Namespace, define, until
from tests.systems.kubernetes.deployment import Deployment


def free_pods(namespace, *arguments):
    command = [sys.executable, "-m", "holdoff", "free-pods", "--kubeconfig", namespace.cluster.kubeconfig, *arguments]
    return subprocess.run(command, env=namespace.cluster.env, capture_output=True, text=True)


def held(namespace):
    return sorted(pod["metadata"]["labels"]["task"] for pod in namespace.pods() if pod["metadata"].get("finalizers"))


def test_an_orphaned_pod_runs_on_with_no_finalizer_whether_or_not_the_operator_was_up(namespace, node, operators):
    for name in ("up", "waiting", "down"):
        namespace.add_task(name)
    first = operators.start()
    for name in ("up", "waiting", "down"):
        namespace.reaches(name, "running")
    namespace.kubectl("delete", "task/up", "--cascade=orphan")
    with namespace.cluster.controllers_paused():  # so the pod still names its owner
        namespace.kubectl("delete", "task/waiting", "--cascade=orphan", "--wait=false")
        until(lambda: held(namespace) == ["down"], "the orphans are freed")
    operators.kill(first)
    namespace.kubectl("delete", "task/down", "--cascade=orphan")
    operators.start()
    until(lambda: not held(namespace), "the last orphan is freed")
    namespace.add_task("control", "succeeds")
    namespace.reaches("control", "done")
    for name in ("up", "waiting", "down"):
        pod = namespace.pod(name)
        assert (pod["status"]["phase"], "deletionTimestamp" in pod["metadata"]) == ("Running", False)


def test_the_deployment_lets_a_namespace_of_tasks_finish_terminating(cluster, namespace, operators):
    doomed = Namespace(cluster)
    for name in ("one", "two"):
        doomed.add_task(name, "unscheduled")
    doomed.add_gang("gang", "unscheduled", "unscheduled")
    Deployment(operators).start()
    until(lambda: held(doomed) == ["gang", "gang", "one", "two"], "all are launched")
    cluster.request("DELETE", doomed.core)
    until(lambda: not cluster.serves(doomed.core), "the namespace has gone")


def test_one_command_frees_a_namespace_whose_operator_has_gone(cluster, namespace, replica):
    doomed, one = Namespace(cluster), replica(admin=True)
    for where in (doomed, namespace):
        one.reconcile(key_of(where.add_task("task", "unscheduled")))
    cluster.request("DELETE", doomed.core)
    until(lambda: "deletionTimestamp" in doomed.pod("task")["metadata"], "the pod is stranded")
    name = doomed.pod("task")["metadata"]["name"]
    assert free_pods(namespace, "-A").stdout.startswith(f"freed {doomed.name}/{name}: its ")
    assert held(namespace) == ["task"]
    until(lambda: not cluster.serves(doomed.core), "the namespace has gone")


def test_the_command_frees_only_stranded_pods_unless_it_is_asked_for_all(namespace, replica):
    one = replica()
    for name in ("lives", "deleted", "remade", "orphan"):
        one.reconcile(key_of(namespace.add_task(name, "unscheduled")))
    namespace.kubectl("delete", "task/deleted", "task/remade")
    namespace.add_task("remade")
    namespace.kubectl("delete", "task/orphan", "--cascade=orphan")
    listed = free_pods(namespace, "-n", namespace.name, "--dry-run", "--json").stdout.splitlines()
    assert [json.loads(line)["reason"] for line in listed] == [
        "its owner is deleted",
        "it has no owner",
        "its owner is deleted",
    ]
    assert len(held(namespace)) == 4
    assert free_pods(namespace, "-n", namespace.name).returncode == 0
    assert held(namespace) == ["lives"]
    free_pods(namespace, "-n", namespace.name, "--all")
    assert held(namespace) == []
    assert free_pods(namespace, "-n", namespace.name).stdout == "no pod is stranded\n"
    bad = free_pods(namespace, "-n", "a/b")
    assert (bad.returncode, bad.stderr) == (2, "holdoff: 'a/b' is not a Kubernetes name\n")


def test_the_command_lets_a_drain_finish_with_no_operator_and_loses_no_success(namespace, node, replica):
    one = replica()
    keys = [key_of(namespace.add_task(name, "ignores-sigterm")) for name in ("killed", "finished", "slow")]
    for key in keys:
        until(lambda key=key: one.reconcile(key).phase == "running", "it runs")
    namespace.request("DELETE", namespace.pods_path)
    node.end(finished := namespace.pod("finished"), 0, "Completed")
    for pod in (finished, namespace.pod("killed")):
        node.finish_deleting(pod)
    done = free_pods(namespace, "-n", namespace.name)
    assert done.stdout.endswith("-1: it is deleted, and has stopped\n")
    assert ("has succeeded" in done.stderr, "has not stopped" in done.stderr) == (True, True)
    assert (held(namespace), len(namespace.pods())) == (["finished", "slow"], 2)
    assert (one.reconcile(keys[0]).decision.kind, one.reconcile(keys[1]).decision.action) == ("system", "done")


@pytest.mark.parametrize("by", ["Survivor", "Newcomer", "Command"])
def test_the_pods_of_a_deleted_definition_are_freed(namespace, replica, by):
    plural = f"{by.lower()}s"
    define(namespace, by)
    key, one = key_of(namespace.add_task("task", "unscheduled", kind=by)), replica(plural)
    one.reconcile(key)
    namespace.kubectl("delete", "crd", f"{plural}.holdoff.example.com")
    if by == "Command":
        until(lambda: "no longer defined" in free_pods(namespace, "-n", namespace.name).stdout, "it is freed")
        assert held(namespace) == []
    else:
        one = one if by == "Survivor" else replica(plural)
        one.run(one.reconciler.run([key]))
        assert namespace.pods() == []


def test_the_operator_outlives_its_definitions(cluster, namespace, node, operators):
    namespace.add_task("task")
    operators.start()
    namespace.reaches("task", "running")
    try:
        cluster.kubectl("delete", "-f", EXAMPLE / "crds.yaml")
        until(lambda: not namespace.pods(), "the pod has gone")
    finally:
        cluster.define()
    namespace.add_run("run")
    namespace.add_task("again", "succeeds")
    namespace.reaches("again", "done")
