"""A `Race` on an event loop, with a task for each send. Calls, the queue and the async adapters all use it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

from holdoff import clock
from holdoff.core.failure import Failure
from holdoff.drivers import scope
from holdoff.drivers.raising import outlast, raise_as_it_was
from holdoff.drivers.run import Function, Run
from holdoff.engine.race import Race, Send, is_hedged


class TaskRace:
    """`start(number)` makes one send. `judge(send)` reads its `value` or `error`, and gives None for a good answer.

    `discard(value)` closes what a send returned in vain.
    """

    def __init__(
        self,
        run: Run,
        start: Callable[[int], Awaitable[Any]],
        judge: Callable[[Send], Failure | None],
        discard: Callable[[Any], Awaitable[object]] | None = None,
    ) -> None:
        self._run, self._race = run, Race(run, clock.current.now())
        self._start, self._judge, self._discard = start, judge, discard
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Send, asyncio.Task[None]] = {}
        self._scopes: dict[Send, scope.Scope] = {}  # each lends its own slot to the calls inside it
        self._cancelled: set[Send] = set()
        self._changed: asyncio.Future[bool] = self._loop.create_future()  # True when a copy is due

    async def decide(self) -> Any:
        """Return or raise what the deciding send did. By then every other one has ended."""
        race, self._run.commit = self._race, self.commit
        try:
            try:
                decided = await self._until_decided()
            except GeneratorExit:  # its loop has gone
                raise
            except BaseException:
                race.abandon()
                await self._unwind(keep=None)
                raise
            if self._run.watchdog is not None:
                self._run.watchdog.release()  # the answer came in time, however long the others take to end
            await self._unwind(keep=decided)
            if decided.error is not None:
                raise_as_it_was(decided.error)
            return decided.value
        finally:
            self._run.commit = None
            race.close()
            for send in race.sends:  # an error's traceback holds its send, and so would wait for the collector
                send.value = send.error = send.failure = None

    def commit(self) -> bool:
        """Keep the send that calls this, and cancel the others. False if it has already lost."""
        race, inside = self._race, scope.current.get()
        send = next((send for send, own in self._scopes.items() if own in inside), None)
        if send is None:  # it is called from outside, so it speaks for the oldest
            race.abandon()
        elif send.failure is None:
            race.commit(send, clock.current.now())
        self._wake()
        return race.decided is not None and send in (None, race.decided)

    async def _until_decided(self) -> Send:
        race = self._race
        self._spawn(race.sends[0])
        while race.decided is None:
            due = race.due
            if await self._change(due) and race.due == due and (copy := race.launch(clock.current.now())):
                self._spawn(copy)
        self._cancel_all_but(race.decided)
        while (task := self._tasks.get(race.decided)) is not None and not task.done():  # it has committed
            await self._change(inf)
        return race.decided

    async def _change(self, due: float) -> bool:
        """Wait for a send to end, or until `due`. True for the latter."""
        timer = clock.current.time_out(max(0.0, due - clock.current.now()), self._ring) if due < inf else None
        self._changed = self._loop.create_future()
        try:
            return await self._changed
        finally:
            if timer is not None:
                timer.cancel()

    def _ring(self) -> None:
        self._wake(is_due=True)

    def _wake(self, is_due: bool = False) -> None:
        if not self._changed.done():
            self._changed.set_result(is_due)

    def _spawn(self, send: Send) -> None:
        task = self._tasks[send] = self._loop.create_task(self._send(send))
        task.add_done_callback(lambda task: self._ended(send, task))

    async def _send(self, send: Send) -> None:
        own = self._scopes[send] = scope.FullScope(lenders=(send.admission,))
        own.enter()
        try:
            send.value = await self._start(send.number)
        except BaseException as error:
            send.error = error
        own.close()
        self._wake()
        if self._race.decided is None:
            self._tell_race(send)

    def _tell_race(self, send: Send) -> None:
        race = self._race
        # If this fails, or the error is one that is never retried, the send decides, and its driver sees to that.
        with contextlib.suppress(Exception):
            if isinstance(send.error, Exception | None):
                failure, now = self._judge(send), clock.current.now()
                return race.succeeded(send, now) if failure is None else race.failed(send, failure, now)
        return race.abandon(send)

    def _ended(self, send: Send, task: "asyncio.Task[None]") -> None:
        if task.cancelled():  # before it began
            send.error = asyncio.CancelledError()
            self._race.abandon(send)
            self._wake()
        self._race.left(send)

    def _cancel_all_but(self, keep: Send | None) -> None:
        """Cancel the other sends, each only once, so that its clean-up is not cut short."""
        for send, task in self._tasks.items():
            if send is not keep and send not in self._cancelled:
                self._cancelled.add(send)
                task.cancel()

    async def _unwind(self, keep: Send | None) -> None:
        """End every send but one, and close what they returned, even if this task is cancelled meanwhile."""
        tasks: list[asyncio.Future[Any]] = list(self._tasks.values())
        cancelled = None
        self._cancel_all_but(keep)
        while True:
            for send in self._tasks:
                if self._discard is not None and send is not keep and send.value is not None:
                    value, send.value = send.value, None
                    tasks.append(asyncio.gather(self._discard(value), return_exceptions=True))
            if not (tasks := [task for task in tasks if not task.done()]):
                break
            if cancelled := await outlast(tasks, cancelled):
                keep = None
        if cancelled is not None:
            raise cancelled


def hedged(run: Run, function: Function) -> Function:
    """What to call in place of `function`, so that each attempt of this run is a race."""
    read_result = run.options.read_result
    verdicts: dict[int, Failure | bool | None] = {}  # by the id of a value, so that the caller's reader sees each once

    def read_once(value: Any) -> Failure | bool | None:
        assert read_result is not None
        if id(value) not in verdicts:
            verdicts[id(value)] = read_result(value)
        return verdicts[id(value)]

    def judge(send: Send) -> Failure | None:
        return run.read_value(send.value) if send.error is None else run.read_error(send.error)

    def attempt(*args: Any, **kwargs: Any) -> Any:
        verdicts.clear()
        if not is_hedged(run):
            return function(*args, **kwargs)
        return TaskRace(run, lambda number: function(*args, **kwargs), judge).decide()

    if read_result is not None:
        run.options = run.options._replace(read_result=read_once)
    return attempt
