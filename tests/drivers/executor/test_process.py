"""Exiting and forking."""

import os

import pytest

from tests.isolation import run_python

pytestmark = pytest.mark.slow

START = """
import atexit, os
from holdoff import RetryExecutor
from tests.drivers.executor.work import in_backoff, slow_policy
from tests.support import Flaky, policy
"""


@pytest.mark.parametrize("ending", ["", "executor.shutdown(wait=False)", "del executor"])
def test_the_interpreter_waits_for_retries_and_then_exits(ending):
    run_python(f"""{START}
flaky, executor = Flaky(ConnectionError, ConnectionError, "ok"), RetryExecutor(policy(wait=0.01))
future = executor.submit(flaky)
atexit.register(lambda: os._exit(0 if future.done() and future.result() == "ok" else 1))
{ending}
""")


def test_nothing_can_be_submitted_once_the_interpreter_is_exiting():
    run_python(f"""{START}
def late():
    try:
        RetryExecutor(policy()).submit(int)
    except RuntimeError as error:
        os._exit("after interpreter shutdown" not in str(error))
    os._exit(1)

atexit.register(late)
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_threads_of_its_own_and_none_of_its_parents_work():
    run_python(f"""{START}
import faulthandler, signal
executor = RetryExecutor(slow_policy(), 1)
waiting = in_backoff(executor)
faulthandler.cancel_dump_traceback_later()  # its thread would be missed by the child as it exits
if not (child := os.fork()):
    signal.alarm(10)
    assert executor.submit(os.getpid).result() == os.getpid()
else:
    assert waiting.cancel()
    assert os.waitpid(child, 0)[1] == 0
""")
