import asyncio
import re

import pytest

from tests.systems.kubernetes.cluster import Cluster, Namespace
from tests.systems.kubernetes.node import Node
from tests.systems.kubernetes.operators import Operators
from tests.systems.kubernetes.replica import Replica


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def namespace(cluster):
    namespace = Namespace(cluster)
    yield namespace
    namespace.clear()


@pytest.fixture
def node(namespace):
    node = Node(namespace)
    yield node
    node.stop()


@pytest.fixture
def operators(namespace, node, tmp_path):
    operators = Operators(namespace, tmp_path / "operator.log")
    yield operators
    operators.stop()
    log = operators.log.read_text()
    print(log[-6000:])
    assert not re.search(r"cannot \w+ resource", log), "the shipped role is too narrow"
    assert "Traceback" not in log
    assert node.overlaps() == [], "two attempts of one task were runnable at once"


@pytest.fixture
def replica(namespace):
    clients = []
    with asyncio.Runner() as runner:

        def make(plural="tasks", template=None, admin=False, **options):
            clients.append(runner.run(namespace.client(admin=admin or plural != "tasks")))
            return Replica(runner, clients[-1], plural, template, options)

        yield make
        for client in clients:
            runner.run(client.close())
