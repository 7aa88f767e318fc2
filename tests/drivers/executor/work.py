"""Work that a test can hold still, so that no test sleeps."""

import threading

from tests.isolation import PATIENCE
from tests.support import Flaky, policy


def slow_policy(*parts):
    """Its first backoff outlasts any test."""
    return policy(*parts, wait=1000)


class Held(Flaky):
    """Each attempt waits for `release`."""

    def __init__(self, *outcomes):
        super().__init__(*outcomes or [None])
        self._began, self._released = threading.Event(), threading.Event()
        self.release = self._released.set

    def __call__(self, *args):
        self._began.set()
        assert self._released.wait(PATIENCE)
        return super().__call__()

    def start_in(self, executor):
        future = executor.submit(self)
        self.wait_until_begun()
        return future

    def wait_until_begun(self):
        assert self._began.wait(PATIENCE)


def settle(executor):
    """Wait until an executor with one thread has given all earlier work its turn."""
    executor.submit(int).result(PATIENCE)


def in_backoff(executor, work=None):
    future = executor.submit(work or Flaky(ConnectionError))
    settle(executor)
    return future
