"""The work under test: a service that follows a script. It may be called from any thread or loop."""

import asyncio
from concurrent.futures import Future

OK, FAIL, FATAL = "ok", "fail", "fatal"
PROGRESS = "progress"  # and then fail
HANG = "hang"  # until the test gives one of the other answers
INTERRUPT = "interrupt"  # as Ctrl-C would


class Service:
    """Each attempt takes the next answer, and the last one repeats."""

    def __init__(self, script, now):
        self._script, self._now = script, now
        self.starts = []  # when each attempt came
        self.answers = []
        self.hanging, self._is_closed = [], False

    def begin(self):
        """An attempt has come. Returns a future of its answer."""
        answer = self._script[min(len(self.starts), len(self._script) - 1)]
        self.starts.append(self._now())
        self.answers.append(answer)
        if answer == HANG:
            return self.hang()
        (future := Future()).set_result(answer)
        return future

    def hang(self):
        self.hanging.append(future := Future())
        if self._is_closed:  # a cancelled call can reach a server after its case has ended
            self.release(FATAL)
        return future

    def close(self):
        self._is_closed = True
        self.release(FATAL)

    def release(self, answer):
        """Give this answer to all that hangs."""
        while self.hanging:
            if (future := self.hanging.pop()).set_running_or_notify_cancel():
                future.set_result(answer)

    @property
    def failures(self):
        """At most this many attempts showed a service in trouble."""
        return self.answers.count(FAIL) + self.answers.count(HANG)


def status_of(answer):
    """As gRPC would name it."""
    return {OK: "OK", FATAL: "NOT_FOUND"}.get(answer, "UNAVAILABLE")


def wait_for(future):
    if (answer := future.result()) == INTERRUPT:
        raise KeyboardInterrupt
    return answer


async def await_for(future):
    await asyncio.sleep(0)  # so that a cancel can land inside even the shortest work
    return future.result() if future.done() else await asyncio.wrap_future(future)
