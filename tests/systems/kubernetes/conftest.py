import subprocess
import sys

import pytest

from tests.systems.kubernetes.cluster import API_VERSION, EXAMPLE, Cluster, Namespace, until
from tests.systems.kubernetes.node import Node


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        cluster.kubectl("apply", "-f", EXAMPLE / "crds.yaml")
        for plural in ("tasks", "runs"):
            until(lambda path=f"/apis/{API_VERSION}/{plural}": cluster.serves(path), f"{plural} are served")
        cluster.kubectl("wait", "--for", "condition=established", "-f", EXAMPLE / "crds.yaml")
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)


@pytest.fixture
def node(namespace):
    node = Node(namespace)
    yield node
    node.stop()


class Operators:
    """Replicas of the example, as its docstring starts them, under the shipped service account."""

    def __init__(self, namespace, log):
        self.namespace, self.log, self.running, self.started = namespace, log, [], 0

    def start(self, backoff="10ms"):
        env = {
            **self.namespace.cluster.env,
            "KUBECONFIG": str(self.namespace.kubeconfig),
            "HOLDOFF_POLICY__TASK__BACKOFF__INITIAL": backoff,
            "HOLDOFF_POLICY__TASK__BACKOFF__MAX": backoff,
        }
        command = ["run", "--standalone", "--namespace", self.namespace.name, EXAMPLE / "task_operator.py"]
        with self.log.open("a") as log:
            process = subprocess.Popen([sys.executable, "-m", "kopf", *command], env=env, stdout=log, stderr=log)
        self.running.append(process)
        self.started += 1
        return process

    def wait_until_up(self):
        until(lambda: self.log.read_text().count("Initial authentication has finished") == self.started, "all are up")

    def kill(self, process):
        assert process.poll() is None, "the operator had died by itself"
        process.kill()
        process.wait()
        self.running.remove(process)


@pytest.fixture
def operators(namespace, node, tmp_path):
    operators = Operators(namespace, tmp_path / "operator.log")
    yield operators
    for process in operators.running:
        process.kill()
        process.wait()
    log = operators.log.read_text()
    print(log[-6000:])
    assert "forbidden" not in log.lower(), "the shipped role is too narrow"
    assert "Traceback" not in log
    assert node.overlaps() == [], "two pods of one task were runnable at once"
