"""The example operator, as a process of its own, under the shipped CRDs, role and policy."""

import collections
import random
import time
from datetime import UTC, datetime

import pytest

from tests.systems.kubernetes.cluster import EXAMPLE, until
from tests.systems.kubernetes.operators import ENDED, state_of, wait_until_tidy


def codes(status):
    return [link.code for link in state_of(status).decision.failure.chain()]


def all_ended(namespace):
    return all(status.get("phase") in ENDED for status in namespace.statuses().values())


def test_a_pod_deleted_before_it_runs_gives_up_at_the_fourth_failure(namespace, node, operators):
    namespace.add_task("task", "deleted-unscheduled")
    operators.start()
    status = namespace.reaches("task", *ENDED)
    wait_until_tidy(namespace)
    assert (status["gaveUp"], status["attempts"], codes(status)) == ("consecutive", 4, ["pod:Deleted"])
    assert node.released("task") == [1, 2, 3, 4]


def test_a_pod_that_runs_between_kills_gives_up_at_the_total(namespace, node, operators):
    chains = {
        "killed": ["exit:137", "signal:KILL"],
        "deleted": ["pod:Deleted", "exit:143", "signal:TERM"],
        "forced": ["pod:Deleted"],
    }
    for fate in chains:
        namespace.add_task(fate, fate)
    operators.start()
    for fate, chain in chains.items():
        status = namespace.reaches(fate, *ENDED)
        assert (status["gaveUp"], state_of(status).tallies, codes(status)) == ("total", {"system": 21}, chain)
    wait_until_tidy(namespace)
    assert node.all_released() == {fate: list(range(1, 22)) for fate in chains}


def test_evictions_are_not_charged_to_the_total(namespace, node, operators):
    namespace.add_task("spared", *["evicted"] * 25, "succeeds")
    namespace.add_task("mixed", *["evicted", "deleted"] * 5, "deleted")
    operators.start()
    spared, mixed = (namespace.reaches(name, *ENDED) for name in ("spared", "mixed"))
    assert (spared["phase"], state_of(spared).tallies) == ("done", {"preempted": 25})
    assert (mixed["gaveUp"], state_of(mixed).tallies) == ("total", {"preempted": 5, "system": 21})
    assert node.all_released() == {"spared": list(range(1, 27)), "mixed": list(range(1, 27))}


KINDS = {
    "deleted-unscheduled": "system",
    "deleted": "system",
    "forced": "system",
    "killed": "system",
    "evicted": "preempted",
    "oom": "user",
    "exit3": "user",
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize("replicas", [1, 2])
def test_counts_are_exact_when_the_leader_is_killed_at_random(namespace, node, operators, replicas):
    rng, scripts = random.Random(replicas), {}

    def add_task():
        # Any order of these stays within the policy. Then it succeeds, or is deleted until the policy ends it.
        fates = rng.sample(sorted(KINDS), 4)
        fates += rng.choice([["succeeds"], ["evicted", *["deleted-unscheduled"] * 3]])
        scripts[name := f"task-{len(scripts)}"] = fates
        namespace.add_task(name, *fates)

    for _ in range(replicas):
        operators.start()
    for round in range(5):
        # New work for each round, and a kill while it is under way: an idle or starting operator proves nothing.
        operators.wait_until_up()
        kill_at = node.changes + rng.randint(3, 50)
        for _ in range(3):
            add_task()
        until(lambda kill_at=kill_at: node.changes >= kill_at, "the operator is at work")
        time.sleep(rng.uniform(0, 0.02))
        operators.kill(operators.leader(), expire=(replicas, round) != (2, 0))
        operators.start()

    until(lambda: all_ended(namespace), "all tasks have ended", 200)
    wait_until_tidy(namespace)
    assert node.all_released() == {name: list(range(1, len(fates) + 1)) for name, fates in scripts.items()}
    for name, status in namespace.statuses().items():
        fates = scripts[name]
        assert state_of(status).tallies == collections.Counter(KINDS[fate] for fate in fates if fate != "succeeds")
        assert status.get("gaveUp") == (None if fates[-1] == "succeeds" else "consecutive")


def test_after_a_restart_nothing_is_launched_for_a_run_that_has_ended(namespace, node, operators):
    namespace.add_run("ends")
    namespace.add_run("vanishes")
    namespace.add_task("fails", run="ends")
    namespace.add_task("lives", run="ends")
    namespace.add_task("finished", "succeeds", run="ends")
    namespace.add_task("orphan", run="vanishes")
    namespace.add_task("control")
    first = operators.start()
    for name in ("fails", "lives", "orphan", "control"):
        namespace.reaches(name, "running")
    namespace.reaches("finished", "done")
    operators.kill(first)

    namespace.end_run("ends")
    namespace.request("DELETE", f"{namespace.runs_path}/vanishes")
    for pod in namespace.pods():
        if pod["metadata"]["labels"]["task"] in ("fails", "orphan", "control"):
            node.end(pod, 137)
    namespace.add_task("late", run="ends")
    namespace.request("DELETE", f"{namespace.tasks_path}/finished")
    namespace.add_task("finished", run="ends")

    operators.start()
    until(lambda: node.released("control") == [1, 2], "the task whose run goes on is relaunched")
    namespace.end_run("run")
    for name in ("fails", "lives", "orphan", "late", "finished", "control"):
        assert namespace.reaches(name, *ENDED)["gaveUp"] == "aborted"
    wait_until_tidy(namespace)
    assert [node.created(name) for name in ("fails", "lives", "orphan", "finished", "late")] == [[1]] * 4 + [[]]


def test_deleting_tasks_leaves_no_pod_even_while_the_operator_is_down(namespace, node, operators):
    for name, fate in {"up": "runs", "down": "runs", "foreground": "runs", "kept": "succeeds"}.items():
        namespace.add_task(name, fate)
    first = operators.start()
    for name in namespace.statuses():
        namespace.reaches(name, "done" if name == "kept" else "running")
    namespace.request("DELETE", f"{namespace.tasks_path}/up")
    until(lambda: len(namespace.pods()) == 3, "the deleted task's pod is gone")
    operators.kill(first)
    namespace.request("DELETE", f"{namespace.tasks_path}/down")
    namespace.request("DELETE", f"{namespace.tasks_path}/kept")
    namespace.request("DELETE", f"{namespace.tasks_path}/foreground?propagationPolicy=Foreground")
    second = operators.start()
    until(lambda: not namespace.pods(), "all pods are gone")
    second.terminate()
    assert second.wait(60) == 0


def test_a_damaged_record_is_logged_and_stops_no_other_task(namespace, node, operators):
    namespace.add_task("damaged")
    namespace.request("PATCH", f"{namespace.tasks_path}/damaged/status", {"status": {"holdoff": {"record": "{"}}})
    operators.start()
    until(lambda: "damaged state record" in operators.log.read_text(), "the damage is logged")
    namespace.add_task("sound", "succeeds")
    namespace.reaches("sound", "done")
    assert node.created("damaged") == []


def test_kubectl_get_shows_attempts_the_next_retry_and_why_it_gave_up(namespace, node, operators):
    namespace.kubectl("apply", "-f", EXAMPLE / "run.yaml")
    namespace.add_task("waits", "oom")
    namespace.add_task("broken", "bad-image")
    namespace.add_task("refused", containers=[])
    operators.start(backoff="1h")
    for name, phase in {"train": "running", "waits": "waiting", "broken": "gave_up", "refused": "gave_up"}.items():
        namespace.reaches(name, phase)

    table = namespace.request("GET", namespace.tasks_path, accept="application/json;as=Table;v=v1;g=meta.k8s.io")
    names = [column["name"] for column in table["columnDefinitions"]]
    rows = {row["cells"][0]: dict(zip(names, row["cells"], strict=True)) for row in table["rows"]}
    shown = {
        name: [row[column] for column in ("Phase", "Attempts", "Gave up", "Last failure")] for name, row in rows.items()
    }
    assert shown == {
        "train": ["running", 1, None, None],
        "waits": ["waiting", 1, None, "pod:OOMKilled"],
        "broken": ["gave_up", 1, "fatal", "pod:InvalidImageName"],
        "refused": ["gave_up", 1, "fatal", "http:422"],
    }
    next_retry = datetime.fromisoformat(rows["waits"]["Next retry"])
    assert 0 <= next_retry.timestamp() - state_of(namespace.status("waits")).decision.retry_at < 1
    assert next_retry > datetime.now(UTC)
    assert "caused by exit:137" in rows["waits"]["Message"]
    assert "spec.containers: Required value" in rows["refused"]["Message"]
    printed = namespace.kubectl("get", "tasks")
    assert printed.splitlines()[-1].split()[:5] == [
        "waits",
        "waiting",
        "1",
        rows["waits"]["Next retry"],
        "pod:OOMKilled",
    ]

    namespace.end_run("run")
    assert "nextRetry" not in namespace.reaches("waits", "aborted")
    namespace.kubectl("patch", "run", "nightly", "--type", "merge", "-p", '{"spec": {"ended": true}}')
    assert namespace.reaches("train", "aborted")["gaveUp"] == "aborted"
