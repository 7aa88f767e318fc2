"""For tests that would hang if they failed, or that change the whole process: signals, forks and the collector."""

import asyncio
import functools
import subprocess
import sys
from pathlib import Path

import pytest

PATIENCE = 10  # seconds, for what takes well under one on a quiet machine

needs_eager_tasks = pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")


def run_python(code):
    """Fails if the code does, or if it hangs. Then the report shows where each thread stood."""
    watched = f"import faulthandler; faulthandler.dump_traceback_later({PATIENCE}, exit=True)\n{code}"
    done = subprocess.run(
        [sys.executable, "-c", watched],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    if done.returncode:
        pytest.fail(f"exit status {done.returncode}\n{done.stderr[-4000:]}", pytrace=False)


def isolated(test):
    """Runs a test in a new interpreter. Its arguments must be literals or paths."""

    @functools.wraps(test)
    def run(**arguments):
        imports = f"from pathlib import PosixPath; from {test.__module__} import {test.__name__} as test"
        run_python(f"{imports}\ntest.__wrapped__(**{arguments!r})")

    return run
