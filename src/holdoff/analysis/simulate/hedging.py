"""A simulated attempt that is hedged. It runs the real race, and turns its waits into events."""

from collections.abc import Callable
from math import inf

from holdoff.analysis.simulate.models import ROUNDING, Behaviour
from holdoff.analysis.simulate.world import Client, World
from holdoff.core.failure import Failure
from holdoff.engine.race import Race, Send
from holdoff.engine.timeouts import next_timeout

_COPY_OFFSET = 10**9  # added to the attempt's number for each copy, so that the model draws afresh for it


class HedgedAttempt:
    """Calls `progressed` and `answered` as the events of a plain attempt do, for the send that decides."""

    def __init__(
        self, world: World, client: Client, progressed: Callable[[Client], None], answered: Callable[[Client], None]
    ) -> None:
        self._world, self._events, self._client = world, world.events, client
        self._progressed, self._answered = progressed, answered
        self._race = Race(client.execution, world.events.now)
        self._sent: dict[Send, tuple[float, Behaviour]] = {}
        self._is_over = False

    def start(self) -> None:
        self._client.held_by = ()
        for progressed in (False, True):
            if (seconds := next_timeout(self._client.execution.policy, progressed=progressed).seconds) < inf:
                self._events.at(self._events.now + seconds, self._time_out, progressed)
        self._send(self._race.sends[0])

    def _send(self, send: Send) -> None:
        client, now = self._client, self._events.now
        behaviour = self._world.model.attempt(client.index, client.execution.number + send.number * _COPY_OFFSET, now)
        self._sent[send] = now, behaviour
        self._world.tally.sent[int(now + ROUNDING)] += 1
        if behaviour.progress_after <= behaviour.lasts:
            self._events.at(now + behaviour.progress_after, self._progress, send)
        self._events.at(now + behaviour.lasts, self._ended, send)
        self._plan_copy()

    def _plan_copy(self) -> None:
        if self._race.due < inf:
            self._events.at(self._race.due, self._launch, self._race.due)

    def _launch(self, due: float) -> None:
        if self._race.due == due:
            copy = self._race.launch(self._events.now)
            self._go_on() if copy is None else self._send(copy)

    def _progress(self, send: Send) -> None:
        if self._race.decided is None:
            self._race.commit(send, self._events.now)
            self._race.close()
            self._progressed(self._client)

    def _ended(self, send: Send) -> None:
        race, failure, now = self._race, self._sent[send][1].failure, self._events.now
        if race.decided in (None, send) and not self._is_over:
            race.succeeded(send, now) if failure is None else race.failed(send, failure, now)
            self._go_on()

    def _go_on(self) -> None:
        self._plan_copy() if self._race.decided is None else self._finish(self._race.decided.failure)

    def _time_out(self, progressed: bool) -> None:
        if not self._is_over and (progressed or self._race.decided is None):
            self._finish(next_timeout(self._client.execution.policy, progressed=progressed).failure())

    def _finish(self, failure: Failure | None) -> None:
        race, client, self._is_over = self._race, self._client, True
        race.close()
        for send, (began, behaviour) in self._sent.items():
            if send is race.decided:
                client.second, client.failure = int(began + ROUNDING), failure
                self._world.model.decided(client.index, behaviour, began)
            elif send.failure is not None:
                self._world.tally.failed[int(began + ROUNDING)] += 1
        self._answered(client)
