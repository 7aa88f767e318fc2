"""How many API calls the example operator makes for each task, by the audit log of a real API server.

Run it as tests/systems/kubernetes/run does. Two replicas serve 500 tasks, or as many as its argument says. Each
fails once and then succeeds. Then both replicas are replaced.
Exits 1 if a task costs over 25 calls, or if the restart makes any for a finished task.
"""

import collections
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.systems.kubernetes.cluster import Cluster, Namespace, until
from tests.systems.kubernetes.node import Node
from tests.systems.kubernetes.operators import ENDED, Operators, state_of, wait_until_tidy

TASKS, TARGET = int(sys.argv[1]) if sys.argv[1:] else 500, 25
LEASE = "1m"  # on a busy machine a shorter one is lost, and the work that is done again would be counted


def sort_of(call: dict) -> str:
    about = call.get("objectRef", {"resource": "discovery"})
    return f"{call['verb']} {'/'.join(filter(None, (about['resource'], about.get('subresource'))))}"


def run_tasks(namespace: Namespace, node: Node, operators: Operators) -> float:
    """Seconds until all have ended. Their counts must be exact."""
    names = [f"task-{number}" for number in range(TASKS)]
    for name in names:
        namespace.add_task(name, "killed", "succeeds")
    began = time.monotonic()
    for _ in range(2):
        operators.start(LEASE_DURATION=LEASE)
    for name in names:  # one by one, since listing them all again and again would slow the server
        until(lambda name=name: namespace.status(name).get("phase") in ENDED, f"{name} has ended", 900)
    wait_until_tidy(namespace, 150)
    seconds = time.monotonic() - began
    outcomes = {name: (status["phase"], state_of(status).tallies) for name, status in namespace.statuses().items()}
    assert outcomes == dict.fromkeys(names, ("done", {"system": 1}))
    assert (node.all_released(), node.overlaps()) == ({name: [1, 2] for name in names}, [])
    return seconds


def stop_gracefully(operators: Operators) -> None:
    for process in operators.running:
        process.terminate()
        process.wait()
    operators.stop()


def serve_one_more(namespace: Namespace, operators: Operators) -> None:
    """Restart the replicas with one new task. It is queued last, so by its end all others have been looked at."""
    namespace.add_task("zz-last", "succeeds")
    for _ in range(2):
        operators.start(LEASE_DURATION=LEASE)
    namespace.reaches("zz-last", "done")


def measure(cluster: Cluster) -> int:
    namespace = Namespace(cluster)
    node, operators = Node(namespace), Operators(namespace, cluster.folder / "operator.log")
    try:
        seconds = run_tasks(namespace, node, operators)
        stop_gracefully(operators)
        calls = cluster.calls_by(namespace.name)
        serve_one_more(namespace, operators)
        later = cluster.calls_by(namespace.name)[len(calls) :]
    finally:
        operators.stop()
        node.stop()
    finished = [
        call
        for call in later
        if call.get("objectRef", {}).get("name", "").removeprefix("task-")[:1].isdecimal()
        or "owner%3D" in call["requestURI"]
    ]
    print(f"{TASKS} tasks of two attempts on two replicas, in {seconds:.0f} s: {len(calls):,} API calls")
    for sort, count in collections.Counter(map(sort_of, calls)).most_common():
        print(f"  {count / TASKS:5.2f} {sort}")
    print(f"  {len(calls) / TASKS:5.2f} for each task, against a target of {TARGET}")
    print(f"A restart and one new task: {len(later)} calls, {len(finished)} of them for finished tasks")
    return int(len(calls) > TARGET * TASKS or bool(finished))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder))
        try:
            cluster.start()
            return measure(cluster)
        finally:
            cluster.stop()


if __name__ == "__main__":
    sys.exit(main())
