"""The reader, on reports captured from real Monarch. tests/systems/monarch reads live ones."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import holdoff
from holdoff import Classify, Failure
from holdoff.readers.monarch import read_mesh_failure
from tests.support import SAMPLES, policy

REPORTS = json.loads((SAMPLES / "monarch-reports.json").read_text())["reports"]
WORKER = "workers_attempt1{'procs': 1/2}"
KILLED = Failure("signal:KILL", "killed by signal 9")
HEADING = "The actor <root>.<app.Worker workers{'procs': 1/2}> and all its descendants have failed:\n  "
SupervisionError = type(
    "SupervisionError", (RuntimeError,), {"__module__": "monarch._rust_bindings.monarch_hyperactor.supervision"}
)


def read(text, mesh_name="workers-E3d86EDVUUu"):
    if mesh_name is None:
        return holdoff.read(SupervisionError(text))
    return read_mesh_failure(SimpleNamespace(mesh_name=mesh_name, report=lambda: text))


def about_the_workers(how):
    return [read(**report) for report in REPORTS[how] if (report["mesh_name"] or "workers").startswith("workers")]


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("kill", Failure("actor:Failed", where=WORKER, cause=KILLED)),
        ("exit3", Failure("actor:Failed", where=WORKER, cause=Failure("exit:3"))),
        ("exit0", Failure("actor:Stopped", where=WORKER, cause=Failure("exit:0"))),
        ("sys.exit", Failure("actor:Failed", where=WORKER, cause=Failure("exit:3", "SystemExit"))),
        ("child", Failure("actor:Failed", where="workers_attempt1", cause=KILLED)),
    ],
)
def test_the_actor_is_blamed_and_its_process_is_the_cause(how, expected):
    assert set(about_the_workers(how)) == {expected}


def test_only_monarchs_hidden_meshes_are_passed_over():
    passed_over = [report["mesh_name"] for report in REPORTS["kill"] if read(**report) is None]
    assert sorted(name.partition("-")[0] for name in passed_over) == ["logger", "setup"]


@pytest.mark.parametrize("name", ["logger", "setup"])
def test_a_users_mesh_may_have_a_hidden_ones_name(name):
    text = HEADING.replace("workers", name) + "the process this actor was running on failed: Killed(sig=9)"
    assert read(text, f"{name}-E3d86EDVUUu").cause == KILLED


def test_an_exception_that_quotes_a_kill_is_not_one():
    (failure,) = about_the_workers("raise")
    assert [link.code for link in failure.chain()] == ["actor:Failed", "python:ValueError"]
    assert "Killed(sig=9)" in failure.cause.message


def test_the_cause_decides():
    tracker = holdoff.Tracker(policy(Classify(system=["signal:KILL"], user=["python:ValueError"])))
    kinds = [tracker.failed(how, about_the_workers(how)[0]).kind for how in ("kill", "raise", "exit3")]
    assert kinds == ["system", "user", "fatal"]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (
            "the process this actor was running on failed: Killed(sig=11, core)",
            "actor:Failed in workers{'procs': 1/2}, caused by signal:SEGV (killed by signal 11)",
        ),
        ("stopped: process is stopping", "actor:Stopped in workers{'procs': 1/2} (stopped: process is stopping)"),
        ("something new", "actor:Failed in workers{'procs': 1/2} (something new)"),
    ],
)
def test_other_reasons(reason, expected):
    assert str(read(HEADING + reason)) == expected


@given(st.sampled_from([report["text"] for reports in REPORTS.values() for report in reports]), st.data())
def test_a_report_in_any_shape_is_still_the_actors_failure(text, data):
    cut = data.draw(st.integers(0, len(text)))
    assert read(text[:cut] + data.draw(st.text())).code.startswith("actor:")
