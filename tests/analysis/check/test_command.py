"""`holdoff check` as people and CI run it."""

import json
import re
import shlex
from pathlib import Path

import pytest

from holdoff.cli import main
from holdoff.config.sources import shipped_names
from tests.support import ROOT

LOOP = """
[policy.pod]
consecutive = 3
total = { retries = 20, exempt = ["preempted"] }
classify = { system = ["signal:*"], preempted = ["pod:Evicted"] }
"""


@pytest.fixture
def holdoff(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("retry.toml").write_text(LOOP)

    def run(command):
        status = main(shlex.split(command))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


def decisions(holdoff, command):
    status, text = holdoff(f"replay {command} --jitter min --json")
    assert status == 0
    return [line["decision"] for line in map(json.loads, text.splitlines()) if line["event"] == "failed"]


def test_every_shipped_policy_passes_with_no_warning(holdoff):
    status, text = holdoff("check --json")
    reports = json.loads(text)
    assert (status, list(reports)) == (0, shipped_names())
    assert {name: report["warnings"] for name, report in reports.items() if report["warnings"]} == {}
    assert {key: reports["flyte-backend"][key] for key in ("bounded", "max_attempts", "exact")} == {
        "bounded": True,
        "max_attempts": 1001,
        "exact": True,
    }


@pytest.mark.parametrize("name", shipped_names())
def test_the_witness_of_a_shipped_policy_replays(holdoff, name):
    report = json.loads(holdoff(f"check {name} --json --witness w.jsonl")[1])[name]
    if report["bounded"]:
        assert decisions(holdoff, f"{name} w.jsonl") == ["retry"] * (report["max_attempts"] - 1) + ["give_up"]
    else:
        assert decisions(holdoff, f"{name} w.jsonl") == ["retry"] * max(50, report["witness_attempts"])


def test_a_policy_that_the_loader_refuses_is_analysed_and_fails(holdoff):
    status, text = holdoff("check --config retry.toml --witness w.jsonl")
    assert (status, text.splitlines()[0]) == (1, "pod: can run for ever")
    assert 'endless = ["preempted"]' in " ".join(text.split())
    assert decisions(holdoff, "pod w.jsonl --config retry.toml")[:50] == ["retry"] * 50


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("endless = true", 0),
        ('endless = ["preempted"]', 0),
        ('endless = ["system"]', 1),
        ("endless = false", 1),
        ('endless = ["preemted"]', 2),
        ('endless = ["fatal"]', 2),
        ('deadline = "1m"', 0),
        ('deadline = "1m"\nbackoff = 0', 1),
    ],
)
def test_only_a_loop_that_is_not_declared_fails(holdoff, line, status):
    Path("retry.toml").write_text(LOOP + line)
    assert holdoff("check retry.toml")[0] == status


def test_the_witness_shows_the_loop_that_was_not_declared(holdoff):
    Path("retry.toml").write_text(LOOP.replace("total", "#") + 'endless = ["preempted", "transient"]')
    holdoff("check retry.toml --witness w.jsonl")
    assert set(re.findall('"code": "(.*?)"', Path("w.jsonl").read_text())) == {"signal:KILL"}


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("flyte-backend --max-attempts 1001", 0),
        ("flyte-backend --max-attempts 1000", 1),
        ("flyte-watch --max-attempts 1000", 1),
        ("--layers grpc,http --max-attempts 20", 0),
        ("--layers grpc,http --max-attempts 19", 1),
    ],
)
def test_max_attempts(holdoff, arguments, status):
    assert holdoff(f"check {arguments}")[0] == status


def test_layers(holdoff):
    reports = json.loads(holdoff("check --layers flyte-sdk-b30,flyte-backend --layers flyte-watch,grpc --json")[1])
    assert reports["flyte-sdk-b30,flyte-backend"]["max_attempts"] == 11 * 1001
    assert reports["flyte-watch,grpc"]["bounded"] is False


def test_variables_apply(holdoff, monkeypatch):
    monkeypatch.setenv("HOLDOFF_CONFIG", "retry.toml")
    monkeypatch.setenv("HOLDOFF_POLICY__POD__TOTAL__EXEMPT", "[]")
    assert holdoff("check")[1].startswith("pod: ends within 21 attempts")


def test_the_pre_commit_hook_checks_each_file_that_it_is_given(holdoff):
    hook = dict(re.findall(r"(\w+): (.*)", (ROOT / ".pre-commit-hooks.yaml").read_text()))
    Path("sub").mkdir()
    Path("sub/holdoff.toml").write_text(LOOP + "endless = true")
    files = [name for name in ("retry.toml", "sub/holdoff.toml", "Cargo.toml") if re.search(hook["files"], name)]
    status, text = holdoff(f"{hook['entry'].removeprefix('holdoff')} --json {shlex.join(files)}")
    assert status == 1
    assert {key: report["ok"] for key, report in json.loads(text).items()} == {
        "retry.toml:pod": False,
        "sub/holdoff.toml:pod": True,
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("flyte-bakend", "did you mean 'flyte-backend'?"),
        ("missing.toml", "missing.toml: cannot be read"),
        ("empty.toml", "has no policies"),
        ("--config ''", "cannot be read"),
        ("--max-attempts 0", "--max-attempts: must be at least 1"),
        ("--max-attempts many", "--max-attempts: 'many' is not a number"),
        ("--layers grpc", "not two or more policies"),
        ("grpc http --witness w.jsonl", "name one of grpc, http"),
        ("grpc --witness no/such/folder", "No such file"),
        ("retry.toml --witness ./retry.toml", "is the policy file"),
        ("huge.toml --witness w.jsonl", "too long to write"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(holdoff, arguments, message):
    Path("empty.toml").touch()
    Path("huge.toml").write_text('[policy.p]\nextends = "grpc"\ntotal = 1000000000')
    status, text = holdoff(f"check {arguments}")
    assert status == 2
    assert message in text
    assert Path("retry.toml").read_text() == LOOP
    assert not Path("w.jsonl").exists()


def test_a_policy_that_ends_but_will_not_load_gets_a_warning(holdoff):
    Path("retry.toml").write_text(LOOP.replace("consecutive = 3", "consecutive = 0"))
    report = json.loads(holdoff("check retry.toml --json")[1])["pod"]
    assert report["max_attempts"] == 1
    assert ("refused", "preempted") in [(note["code"], note["subject"]) for note in report["warnings"]]


def test_a_service_config_may_be_named_as_a_file(holdoff):
    Path("service.json").write_text('{"methodConfig": [{"name": [{"service": "a.B"}], "timeout": "1s"}]}')
    assert holdoff("check service.json") == holdoff("check --config service.json")
    assert holdoff("check service.json")[1].startswith("a.B/*: ends within 1 attempt")


def test_a_witness_can_be_piped(holdoff, capsys):
    holdoff("check grpc --witness file")
    assert main(["check", "grpc", "--witness", "-"]) == 0
    witness, report = capsys.readouterr()
    assert (witness, Path("-").exists()) == (Path("file").read_text(), False)
    assert report.startswith("grpc: ends within 5 attempts")
