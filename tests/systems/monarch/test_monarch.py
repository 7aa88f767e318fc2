"""Real Monarch on the CPU. Each test has a process of its own, since Monarch starts once in a process."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from holdoff.adapters.monarch import MeshTracker, read_failure
from tests.support import policy

HERE = Path(__file__).parent
WORKER = "workers_attempt1{'procs': 1/2}"
KILLED = "signal:KILL (killed by signal 9)"


@pytest.fixture
def python():
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | {
        "DO_NOT_TRACK": "1",
        "ENABLE_OTEL_METRICS": "false",
        "ENABLE_OTEL_TRACING": "false",
        "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "500ms",
    }

    def python(script, *arguments):
        return subprocess.check_output([sys.executable, script, *arguments], env=env, text=True, timeout=90)

    return python


@pytest.fixture
def watch(python):
    return lambda how, reports: json.loads(python(HERE / "deaths.py", "watch", how, str(reports)))


@pytest.mark.parametrize(
    ("how", "reports", "cause", "decision"),
    [
        ("kill", 6, KILLED, "retry"),
        ("idle", 5, KILLED, "retry"),
        ("exit3", 6, "exit:3", "give_up"),
        ("term", 6, "signal:TERM (killed by signal 15)", "give_up"),
    ],
)
def test_a_death_is_the_actors_failure_with_its_cause_and_counts_once(watch, how, reports, cause, decision):
    result = watch(how, reports)
    assert len(result["seen"]) == reports
    assert {seen["read"] for seen in result["seen"]} == {
        f"actor:Failed in {WORKER}, caused by {cause}",
        f"actor:Failed in logger_attempt1{{'procs': 1/2}}, caused by {cause}",
        f"actor:Failed in other{{'procs': 1/2}}, caused by {cause}",
        None,  # Monarch's hidden meshes
    }
    decisions = sorted(str(seen["decision"]) for seen in result["seen"])
    assert decisions == sorted([decision, "None", *["none"] * (reports - 2)])
    assert result["next_attempt"] == 2


@pytest.mark.parametrize(
    ("how", "reports", "read"),
    [
        ("exit0", 1, f"actor:Stopped in {WORKER}, caused by exit:0"),
        ("sys.exit", 2, f"actor:Failed in {WORKER}, caused by exit:3 (SystemExit)"),
        (
            "raise",
            1,
            f"actor:Failed in {WORKER}, caused by python:ValueError"
            " (the process this actor was running on failed: Killed(sig=9))",
        ),
    ],
)
def test_an_actors_own_end(watch, how, reports, read):
    result = watch(how, reports)
    assert [seen["read"] for seen in result["seen"]] == [read] * reports
    assert result["next_attempt"] == 2


def test_a_death_that_a_child_escalated_is_not_taken_for_the_hidden_loggers(watch):
    result = watch("child", 2)
    assert [seen["read"].endswith(f"caused by {KILLED}") for seen in result["seen"]] == [True, True]
    assert not any("logger-" in seen["read"] for seen in result["seen"])
    assert [seen["decision"] for seen in result["seen"]] == ["retry", "none"]


@pytest.mark.parametrize(
    ("how", "rule", "attempts", "cause"), [("kill", "total", 3, KILLED), ("exit3", "fatal", 1, "exit:3")]
)
def test_any_driver_reads_a_calls_supervision_error(python, how, rule, attempts, cause):
    gave_up = json.loads(python(HERE / "deaths.py", "call", how))
    assert gave_up == [rule, attempts, f"actor:Failed in workers{{'procs': 0/1}}, caused by {cause}"]


def test_two_trackers_with_one_name_count_only_their_own_deaths(python):
    assert json.loads(python(HERE / "deaths.py", "neighbours")) == [1, 2]


def test_the_example_respawns_its_mesh(python):
    printed = python(HERE.parents[2] / "examples/monarch_respawn.py")
    assert printed.splitlines() == [
        f"retry in 500ms after failure 1 (system): actor:Failed in {WORKER}, caused by {KILLED}",
        "retry in 1s after failure 2 (user): actor:Failed in workers_attempt2{'procs': 1/2}, caused by exit:3",
        "finished on attempt 3",
    ]


@pytest.mark.parametrize("name", ["Workers", "my workers", "a.b", "9", "x" * 41, ""])
def test_a_name_that_monarch_would_change_is_refused(name):
    with pytest.raises(ValueError, match="mesh name"):
        MeshTracker(policy()).name(name)


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="expected a MeshFailure or a SupervisionError, not str"):
        read_failure("Killed(sig=9)")
