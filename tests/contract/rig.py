"""What a situation acts through: one driver, its gates, the service and the time, for one play of one case."""

import asyncio
import contextlib
import json
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import holdoff
from tests.contract.drivers import CANCELLED, Ended
from tests.contract.gates import NEVER
from tests.contract.service import Service

TRANSIENT = ["python:ConnectionError", "python:httpx.ReadError", "UNAVAILABLE", "DEADLINE_EXCEEDED"]
CLASSIFY = holdoff.Classify(transient=TRANSIENT)
LOOKS = 1000  # for what must happen: about a real second. They are counted, not timed, so a stall uses up only one.


class TooLate(AssertionError):
    """Something was not done in time. On the real clock a busy machine may be why, so it gets more time."""


class Rig:
    def __init__(self, case, clock, soon, turns):
        self.case, self.clock, self.turns = case, clock, turns
        self.soon = soon  # seconds: a wait that the case sits out
        self.now = clock.now if clock else time.monotonic
        self.heard = []  # the hooks that were called
        self.hanging_hook = None
        self.maybe_sent = 0  # attempts that may have passed the gates unseen by the service
        self.may_lose_a_token = False
        # These two are in the loop's time, which for a thread under the virtual clock is real.
        self._moment = (case.driver.soon if clock and not case.loop_is_virtual else soon) / 4
        self._between_looks = 0.01 if case.loop_is_virtual else 0.4 * self._moment
        self.stack = contextlib.AsyncExitStack()
        self._own_tasks = {asyncio.current_task()}

    # Setting up

    async def set_up(self, *script, retries=2, backoff=None, deadline=None, shut_for=NEVER, live=False):
        """`retries` is of failures in a row. `shut_for` is for the gate under test, if it opens by itself."""
        self.service = Service(script, self.now)
        self.gates = [
            kind(self, shut_for if kind is self.case.gate and kind.opens_by_itself else NEVER)
            for kind in self.case.gates
        ]
        self.gate = next((gate for gate in self.gates if type(gate) is self.case.gate), None)
        self.retries, self._backoff = retries, self.soon / 10 if backoff is None else backoff
        self.policy = self._live_policy() if live else self._fixed_policy(deadline)
        for gate in self.gates:
            gate.it = self.policy.current.gates[gate.place or gate.role]
            await gate.prepare()
        self.driver = self.case.driver(self)
        await self.driver.open(self.stack)
        self.stack.callback(self.service.close)
        self._own_threads = set(threading.enumerate())

    def _fixed_policy(self, deadline):
        return holdoff.Policy(
            CLASSIFY,
            holdoff.ConsecutiveLimit(self.retries),
            holdoff.TotalLimit(9),
            holdoff.Backoff(self._backoff, max=self._backoff, jitter="none"),
            *([holdoff.Deadline(deadline)] if deadline else []),
            *(gate.make() for gate in self.gates),
        )

    def _live_policy(self):
        self._file = Path(self.stack.enter_context(tempfile.TemporaryDirectory()), "retry.toml")
        self._write()
        self._config = holdoff.load(self._file, env={})
        return self._config.live("p")

    def _write(self):
        lines = [
            "[policy.p]",
            f"classify.transient = {json.dumps(TRANSIENT)}",
            f"consecutive = {self.retries}",
            "total = 9",
            f'backoff = {{ initial = {self._backoff}, max = {self._backoff}, jitter = "none" }}',
            *(f"gates.{gate.role} = {gate.toml()}" for gate in self.gates),
        ]
        self._file.write_text("\n".join(lines))

    # Acting

    def start(self, within=None):
        with holdoff.within(within):
            self.started_at, self.work = self.now(), self.driver.start()
        self.work.add_done_callback(lambda _: setattr(self, "ended_at", self.now()))
        self.stack.callback(lambda: self.work.done() or self.driver.cancel(self.work))

    async def start_and_hang(self, within=None):
        self.start(within)
        await self.until(lambda: self.service.hanging or self.work.done(), "the first attempt is sent")
        self.in_time(self.service.hanging, "the work ended before its first attempt")

    def answer(self, answer):
        """End the attempt that hangs. Returns the time."""
        now = self.now()
        self.service.release(answer)
        return now

    def cancel(self):
        self.driver.cancel(self.work)

    def reload(self):
        self._write()
        assert self._config.reload()

    async def shut(self, *gates):
        for gate in gates or [self.gate]:
            gate.shut_at = self.now()
            await gate.shut()

    async def open(self):
        """Let the gate under test open. Returns the time before which nothing may pass it."""
        if self.gate.opens_by_itself:
            return self.gate.shut_at + 0.9 * self.gate.shut_for
        await self.settle()
        now = self.now()
        await self.gate.open()
        return now

    @property
    def later_gates(self):
        return self.gates[self.gates.index(self.gate) + 1 :]

    def spawn(self, coroutine):
        """A task that is the test's, and not the driver's."""
        self._own_tasks.add(task := asyncio.ensure_future(coroutine))
        self.stack.callback(task.cancel)
        return task

    def hear(self, hook):
        """A hook was called. Returns a future, which it waits for."""
        self.heard.append(hook)
        if hook == self.hanging_hook:
            return self.service.hang()
        (future := Future()).set_result(None)
        return future

    # Time

    async def settle(self):
        """Let the work get as far as it can. If real time is too short for that, a case proves less, but passes."""
        await asyncio.sleep(self._moment)

    def stall(self, seconds):
        """Time passes, and the loop does not run."""
        (self.clock.advance if self.clock else time.sleep)(seconds)

    async def take_turns(self):
        """Let the loop go round `turns` times. Virtual time moves too, or no timer would ever fall due."""
        for _ in range(self.turns):
            await asyncio.sleep(0)
            if self.clock:
                self.clock.advance(self.soon / 10)

    async def until(self, condition, what):
        for look in range(LOOKS):
            if condition():
                return
            await asyncio.sleep(0 if look < 10 else self._between_looks)
        raise AssertionError(f"waited in vain until {what}")

    def in_time(self, condition, otherwise):
        if not condition:
            raise TooLate(otherwise)

    # Checking

    @property
    def sent(self):
        return len(self.service.starts)

    def gave_up(self, rule, attempts, error):
        return Ended("gave up", rule, attempts, self.driver.errors[error])

    async def ended(self):
        for _ in range(LOOKS // 20):
            await asyncio.wait([self.work], timeout=20 * self._between_looks)
            if hasattr(self, "ended_at"):  # which is set a turn after the work is done
                return self.driver.ended(self.work)
        raise AssertionError(f"the work did not end; it sent {self.sent} attempts")

    async def expect(self, expected, sent):
        assert (await self.ended(), self.sent) == (expected, sent)
        if "on_give_up" in self.driver.hooks:
            times = expected.how == "gave up"
            await self.until(lambda: self.heard.count("on_give_up") >= times, "on_give_up is called")
            assert self.heard.count("on_give_up") == times
        if expected == CANCELLED:
            await self.stays_ended()

    async def stays_ended(self):
        sent = self.sent
        await self.settle()
        assert self.sent <= sent + self.maybe_sent, "an attempt was sent after the work had ended"

    def assert_retries_heard(self, times):
        if "on_retry" in self.driver.hooks:
            assert self.heard.count("on_retry") == times

    def assert_at(self, moment, expected):
        """Never early. A driver that polls may be a little late, and on the real clock any driver may."""
        assert moment >= expected - self.soon / 5
        if self.clock:
            assert moment <= expected + self.soon / 2

    def tasks(self):
        return self.driver.tasks() - self._own_tasks

    def threads(self):
        others = [part for owner in (self.driver, *self.gates) for part in owner.threads]
        new = set(threading.enumerate()) - self._own_threads
        return [thread for thread in new if not any(part in thread.name for part in others)]

    async def assert_nothing_is_held(self):
        """While the gates are still shut and the driver still open: opening or closing them might hide a leak."""
        sent = self.sent
        await self.until(lambda: not self.tasks(), "no task is left over")
        await self.until(lambda: not self.threads(), "no thread is left over")
        for gate in self.gates:
            await gate.assert_free()
        assert self.sent <= sent + self.maybe_sent, "an attempt was sent after the work had ended"
