"""`status`, `history`, `revive` and `abort` on the real API server, with only the operator's rights."""

import asyncio
import json

import pytest

from holdoff.adapters.kubernetes import ResourceStore, key_of
from holdoff.cli import main
from holdoff.cli.stores import kubernetes
from tests.cli.shell_cases import OOM, Desk, ShellCases
from tests.systems.kubernetes.cluster import API_VERSION, Namespace, until

TASKS = "tasks.holdoff.example.com"


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))


@pytest.fixture
def desk(namespace, clock, capsys, tmp_path):
    def add(name):
        return key_of(namespace.add_task(name))

    with asyncio.Runner() as runner:
        client = runner.run(namespace.client())
        arguments = [TASKS, "--kubeconfig", str(namespace.kubeconfig), "-n", namespace.name]
        yield Desk(ResourceStore(client, API_VERSION, "tasks"), arguments, runner.run, add, clock, capsys, tmp_path)
        runner.run(client.close())


class TestOnKubernetes(ShellCases):
    pass


def test_the_operator_acts_on_the_shell(namespace, operators):
    def live():
        return [pod["metadata"]["uid"] for pod in namespace.pods() if pod["status"].get("phase") == "Running"]

    arguments = [TASKS, "job", "--kubeconfig", str(namespace.kubeconfig), "-n", namespace.name]
    namespace.add_task("job")
    operators.start()
    first = until(live, "its pod runs")
    assert main(["abort", *arguments, "--reason", "wrong bucket"]) == 0
    until(lambda: not live(), "its pod has stopped")
    assert main(["revive", *arguments]) == 0
    assert until(live, "another pod runs") != first
    assert namespace.reaches("job", "running")["attempts"] == 2


def test_status_says_why_the_operator_finds_a_task_stuck(desk, namespace, operators):
    namespace.add_task("job", nodeSelector={"no": "such"})
    operators.start()
    until(lambda: namespace.status("job").get("reason") == "Unschedulable", "it is stuck")
    (row,) = desk.json("status", "--failing")
    assert (row["phase"], row["stuck"]) == ("pending", f"Unschedulable: {namespace.status('job')['message']}")


def test_keys_and_types_are_taken_as_people_type_them(desk, namespace):
    desk.play("job", OOM)
    key = desk.keys["job"]
    for typed in ("job", f"{namespace.name}/job", key):
        assert desk.json("status", typed)[0]["key"] == key
    for name in ("Task.holdoff.example.com", "tasks.v1.holdoff.example.com"):
        desk.arguments[0] = name
        assert desk.json("status")[0]["key"] == key
    desk.shell("abort", f"{namespace.name}/job/an-older-uid", status=1)
    desk.shell("status", "../runs/run", status=2)


def test_a_list_comes_in_pages_from_the_contexts_namespace_or_from_all(desk, namespace, cluster, monkeypatch, tmp_path):
    monkeypatch.setattr(kubernetes, "PAGE", 2)
    for name in "abcde":
        desk.add(name)
    (other := Namespace(cluster)).add_task("a")
    config = json.loads(cluster.kubeconfig.read_text())
    config["contexts"][0]["context"]["namespace"] = namespace.name
    (path := tmp_path / "config").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(path))
    desk.arguments = [TASKS]
    assert [row.split()[0] for row in desk.rows("status")] == ["KEY", *"abcde", "5"]
    monkeypatch.setattr(kubernetes, "PAGE", 50)
    main(["status", TASKS, "-A"])  # its status depends on what other tests have left
    listed = {row.split()[0] for row in desk.capsys.readouterr().out.splitlines()}
    other.clear()
    assert {f"{namespace.name}/e", f"{other.name}/a"} <= listed


def test_a_status_that_has_lost_its_record_is_damaged(desk, namespace):
    desk.play("job", OOM)
    namespace.request("PATCH", f"{namespace.tasks_path}/job/status", {"status": {"holdoff": {"record": None}}})
    assert desk.json("status", status=1)[0]["error"] == "status.holdoff has lost its record"


def test_mistakes_name_their_cause_and_no_credential(namespace, cluster, capsys, tmp_path):
    admin, own = (["--kubeconfig", str(path)] for path in (cluster.kubeconfig, namespace.kubeconfig))
    (broken := tmp_path / "broken").write_text("users: [{token: hunter2")
    for arguments, problem in [
        (["taks.holdoff.example.com", *admin], f"did you mean '{TASKS}'?"),
        (["tasks.holdof.example.com", *admin], "there is no such store"),
        ([TASKS, *admin, "-n", "no-such"], "there is no namespace no-such"),
        ([TASKS, *admin, "--context", "prod"], "context 'prod' of the kubeconfig"),
        ([TASKS, "--kubeconfig", str(cluster.write_kubeconfig("wrong", "hunter2"))], "http:401"),
        ([TASKS, *own, "-n", "default", "--context", "test", "--table", "t"], "--table is for a PostgreSQL store"),
        ([TASKS, "--kubeconfig", str(broken)], "cannot be read"),
        ([TASKS], "there is no kubeconfig"),
    ]:
        assert main(["status", *arguments]) == 2
        errors = capsys.readouterr().err
        assert problem in errors
        assert "hunter2" not in errors
