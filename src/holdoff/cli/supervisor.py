"""What `holdoff run` adds to a `Reconciler`: a store of one file, and signals."""

import asyncio
import contextlib
import os
import signal

import attrs

from holdoff.adapters.process_keeper import ENDING_SIGNALS
from holdoff.cli.child import Child, HungUp
from holdoff.cli.common import print_error
from holdoff.cli.state_file import KEY, read_state, write_state
from holdoff.core.policy import Policy
from holdoff.core.state import State
from holdoff.drivers.reconciler.ports import Stored
from holdoff.drivers.reconciler.reconciler import Reconciler

_FORWARDED = (*ENDING_SIGNALS, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
_POLL = 0.5  # the end of a child of our own is handled at once, by SIGCHLD


class Supervisor:
    """Runs the command, and is its reconciler's store. The caller makes sure that nobody else uses the file."""

    def __init__(self, policy: Policy, path: str, child: Child, *, revive: bool) -> None:
        self._path, self._child = path, child
        self._reconciler = Reconciler(policy, store=self, launcher=child, poll=_POLL)
        self._is_new = not os.path.exists(path)
        self._signals: list[int] = []
        self._woken = asyncio.Event()
        self._interrupted = self._child_was_interrupted = False
        self.stopped_by: int | None = None
        self.state = State() if self._is_new else read_state(path)
        if revive and self.state.decision.final:
            self.state = State(self.state.attempt, self.state.attempt)

    @property
    def ends_by_sigint(self) -> bool:
        """Whether a SIGINT came, and the command did not answer it with a status of its own."""
        answered = self._child_was_interrupted and self._child.status not in (None, 128 + signal.SIGINT)
        return self._interrupted and not answered

    async def load(self, key: str) -> Stored:
        return Stored(self.state.to_json(), "")

    async def save(self, key: str, data: str, *, version: str) -> bool:
        self._store(State.from_json(data))
        return True

    async def run(self) -> None:
        """Supervise until the work has ended, or a signal has stopped it. No child is left."""
        loop = asyncio.get_running_loop()
        handled = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]  # respects nohup
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGCHLD, *handled):
                loop.add_signal_handler(number, self._on_signal, number)
                stack.callback(loop.remove_signal_handler, number)  # a loop that is closing cannot take a signal
            await self._supervise()
            await self._pause(0)  # hears a signal that came as the work ended

    async def _supervise(self) -> None:
        if self._is_new or (not self.state.decision.final and self._child.folder.fence() >= self.state.attempt):
            await self._discard(None)  # the file was deleted, or an older one put back
        self._store(self.state)  # nothing starts unless it can be counted
        if self._has_uncounted_attempt() and self._child.command.is_of_another():
            print_error("warning: taking over an attempt of a different command; this one starts only as its retry")
        try:
            while self.stopped_by is None:
                if (wait := await self._reconcile()) is None:
                    return
                await self._pause(wait)
        except HungUp:
            self.stopped_by = signal.SIGHUP
        await self._stop()

    def _has_uncounted_attempt(self) -> bool:
        return not self.state.decision.final and self._child.folder.record(self.state.attempt).exists()

    async def _reconcile(self) -> float | None:
        reported = False
        while True:
            try:
                return (await self._reconciler.reconcile(KEY)).requeue_after
            except OSError as error:
                # A full disk is no reason to walk away from a child that still runs.
                if not self._child.is_alive(self.state.attempt):
                    raise
                if not reported:
                    print_error(f"{error}; trying again while the command runs")
                reported = True
                await self._pause(_POLL)
                if self.stopped_by is not None:
                    return 0.0

    async def _stop(self) -> None:
        """Wait for the child to end, and discard it. It neither failed nor finished: only its number is used up."""
        state, n = self.state, self.state.attempt
        self._child.status = None
        if self._has_uncounted_attempt():
            while self._child.is_alive(n):
                await self._pause(_POLL)
            self._store(attrs.evolve(state, counted=n, started=n, progress=None))
        await self._discard(n if state.decision.final else self.state.counted)

    async def _discard(self, through: int | None) -> None:
        while not await self._child.discard(KEY, through=through):
            await self._pause(_POLL)

    async def _pause(self, seconds: float) -> None:
        """Sleep, then forward signals. Only this does, so none slips between a decision to launch and the launch."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), seconds)
        self._woken.clear()
        while self._signals:
            number, n = self._signals.pop(0), self.state.attempt
            if number == signal.SIGINT:
                self._interrupted = True
                self._child_was_interrupted |= self._child.is_alive(n)
            if self._child.folder.send(n, bytes([number])) and number == signal.SIGHUP:
                self._child.hung_up = n
            if number in ENDING_SIGNALS:
                self.stopped_by = number

    def _on_signal(self, number: int) -> None:
        if number != signal.SIGCHLD:
            self._signals.append(number)
        self._woken.set()

    def _store(self, state: State) -> None:
        write_state(self._path, state)
        self.state = state
