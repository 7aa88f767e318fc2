"""Real tasks, started as a cluster starts them. The task's module calls `install()` after the controller is up."""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from flyte._internal.runtime import io
from flyteidl2.core.execution_pb2 import ExecutionError
from flyteidl2.task.common_pb2 import Outputs

from tests.systems.flyte.backend import USES_CONNECT, action_id

A0 = Path(sys.executable).with_name("a0")


class Cluster:
    def __init__(self, backend, folder):
        self.backend, self.folder, self.processes = backend, folder, []
        shutil.copy(Path(__file__).with_name("tasks.py"), folder)
        (folder / "inputs.pb").touch()

    def start(self, task, **variables):
        arguments = ["--inputs", self.folder / "inputs.pb", "--outputs-path", self.folder / "a0", "--version", "1"]
        arguments += ["--raw-data-path", self.folder / "raw", "--resolver"]
        arguments += ["flyte._internal.resolvers.default.DefaultTaskResolver", "mod", "tasks", "instance", task]
        return self._spawn("a0", arguments, variables)

    def result(self, process):
        assert process.wait(90) == 0
        return (
            Outputs.FromString((self.folder / "a0/outputs.pb").read_bytes()).literals[0].value.scalar.primitive.integer
        )

    def run_child(self, request):
        """Runs the command line in the child's own task spec."""
        name = request.action_id.name
        outputs = str(self.folder / name)
        fields = {"input": request.input_uri, "outputPrefix": outputs, "runName": "run", "actionName": name}
        _, *arguments = (
            re.sub(r"{{\.(\w+)}}", lambda field: fields.get(field[1], f"{outputs}/{field[1]}"), argument)
            for argument in request.task.spec.task_template.container.args
        )
        failed = self._spawn(name, arguments, {}).wait(90)
        self.backend.report(request.action_id, "FAILED" if failed else "SUCCEEDED", outputs)

    def _spawn(self, name, arguments, variables):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "DO_NOT_TRACK": "1",
            "GRPC_DNS_RESOLVER": "native",
            "FSSPEC_FILE": '{"auto_mkdir": true}',
            "_U_EP_OVERRIDE": f"localhost:{self.backend.port}",
            "_U_RUN_BASE": str(self.folder),
            "_U_ORG_NAME": "o",
            "FLYTE_INTERNAL_EXECUTION_PROJECT": "p",
            "FLYTE_INTERNAL_EXECUTION_DOMAIN": "d",
            "RUN_NAME": "run",
            "ACTION_NAME": name,
        }
        self.processes.append(process := subprocess.Popen([A0, *arguments], cwd=self.folder, env=env | variables))
        return process


@pytest.fixture
def cluster(backend, tmp_path):
    yield (cluster := Cluster(backend, tmp_path))
    for process in cluster.processes:
        process.kill()
        process.wait()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.02)


def test_a_task_with_children_completes_through_an_outage(backend, cluster):
    backend.answer = lambda name, nth: "UNAVAILABLE"
    # The stock SDK would give up at the first failure, so only the policy can get this through.
    parent = cluster.start("sum_of_squares", _F_MAX_RETRIES="0", HOLDOFF_POLICY__FLYTE_SDK__TOTAL__RETRIES="50")
    wait_for(lambda: len(backend.calls) == 3, parent)
    backend.stop()
    time.sleep(2)
    with ThreadPoolExecutor() as pool:
        backend.answer, backend.execute = (
            lambda name, nth: None,
            lambda request: pool.submit(cluster.run_child, request),
        )
        backend.start()
        assert cluster.result(parent) == 1 + 4 + 9
    assert len(backend.landed) == 3


def test_a_task_catches_the_one_child_that_ran_out_of_retries(backend, cluster):
    backend.answer = lambda name, nth: "UNAVAILABLE" if name == next(iter(backend.calls)) else None
    assert cluster.result(cluster.start("fan_out", _F_MAX_RETRIES="1")) == 1
    assert sorted(map(len, backend.calls.values())) == [1] * 7 + [2]


@pytest.mark.parametrize(
    ("limit", "in_flight"), [("", 2), ("1", 1), ("5", 5), ("unlimited", 2)], ids=["alias", "lower", "higher", "none"]
)
def test_the_policy_limits_children_in_flight_in_place_of_the_sdk(backend, cluster, limit, in_flight):
    backend.execute = lambda request: None
    parent = cluster.start("fan_out", _F_P_CNC="2", HOLDOFF_POLICY__FLYTE_SDK__CONCURRENCY__LIMIT=limit)
    wait_for(lambda: len(backend.landed) >= in_flight, parent)
    time.sleep(0.5)
    assert len(backend.landed) == in_flight
    for ended in range(8):
        wait_for(lambda ended=ended: len(backend.landed) > ended, parent)
        assert len(backend.landed) <= ended + in_flight
        backend.report(action_id(backend.landed[ended]))
    assert cluster.result(parent) == 0


def test_a_task_outlasts_a_cancelled_watch_and_stops_its_child_through_a_refused_abort(backend, cluster):
    backend.execute = lambda request: backend.end_watches("CANCELLED")
    backend.answer_abort = lambda name, nth: "UNAVAILABLE" if nth < 3 else None
    assert cluster.result(cluster.start("impatient", HOLDOFF_POLICY__FLYTE_WATCH__BACKOFF__INITIAL="10ms")) == 1
    assert (backend.watch_calls, len(backend.aborted), backend.aborted) == (2, 1, backend.landed)


def test_a_task_whose_watch_gives_up_ends_with_a_system_error(backend, cluster):
    backend.execute = lambda request: backend.end_watches("CANCELLED")
    cluster.start("sum_of_squares", HOLDOFF_POLICY__FLYTE_WATCH__CONSECUTIVE__RETRIES="0").wait(90)
    document = (io.execution_pb2 if USES_CONNECT else io.errors_pb2).ErrorDocument
    error = document.FromString((cluster.folder / "a0/error.pb").read_bytes()).error
    assert (error.code, error.origin) == ("InformerWatchFailure", ExecutionError.SYSTEM)
    assert "by rule consecutive" in error.message
