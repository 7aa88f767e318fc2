"""Real controllers on SQLite, with real children, killed at random moments."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.drivers.reconciler.killed_controllers import open_store
from tests.processes import lines_of

pytestmark = pytest.mark.slow


def test_counts_are_exact_through_sigkill_of_two_replicas(tmp_path):
    check_killed_controllers(tmp_path, str(tmp_path / "jobs.db"))


def check_killed_controllers(tmp_path, name):
    script = Path(__file__).with_name("killed_controllers.py")
    done = subprocess.run([sys.executable, script, name], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert int(done.stdout.split()[-1]) >= 5

    async def outcomes():
        async with open_store(name) as store:
            states = {key: (await store.load(key)).state for key in await store.keys()}
        return {key: (state.decision.rule or state.decision.action, state.tallies) for key, state in states.items()}

    assert asyncio.run(outcomes()) == {
        "never-runs": ("consecutive", {"system": 5}),
        "runs-between-kills": ("total", {"system": 8}),
        "preempted": ("done", {"preempted": 9}),
        "hangs": ("consecutive", {"transient": 5}),
    }
    for job, attempts in {"never-runs": 5, "runs-between-kills": 8, "preempted": 10}.items():
        assert lines_of(tmp_path / f"{job}.runs") == [str(n + 1) for n in range(attempts)]
    assert not (tmp_path / "overlap").exists()
    assert {file.suffix for file in tmp_path.glob("attempts/*/*.*")} == {".discarded"}
