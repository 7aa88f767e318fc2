"""Respawns a Monarch mesh under a policy. One worker is killed, the next exits with 3, and the third mesh finishes.

    pip install ".[monarch]"
    HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY=500ms python examples/monarch_respawn.py

Without that variable, Monarch takes 10 s to notice each death.
"""

import asyncio
import os
import signal

from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, current_rank, endpoint, this_host, this_proc

import holdoff
from holdoff.adapters.monarch import MeshTracker


class Worker(Actor):
    @endpoint
    def load(self):
        """A real worker would read its checkpoint here."""

    @endpoint
    def train(self, attempt):
        if current_rank().rank == 1 and attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if current_rank().rank == 1 and attempt == 2:
            os._exit(3)


class Supervisor(Actor):
    def __init__(self):
        policy = holdoff.Policy(
            holdoff.Classify(system=["signal:*"], user=["exit:*"]),
            holdoff.TotalLimit(10),
            holdoff.TotalLimit(1, only=["user"], name="crashes"),
            holdoff.Backoff(initial=0.5, jitter="none"),
        )
        self.tracker, self.decisions = MeshTracker(policy), asyncio.Queue()

    def __supervise__(self, failure):
        decision = self.tracker.failed(failure)
        if decision is None:
            return False  # another mesh: let it escalate
        if decision.action != "none":
            self.decisions.put_nowait(decision)
        return True

    @endpoint
    async def run(self):
        while True:
            procs = this_host().spawn_procs(per_host={"procs": 2})
            workers = procs.spawn(self.tracker.name("workers"), Worker)
            try:
                await workers.load.call()
                self.tracker.progress()
                await workers.train.call(self.tracker.attempt)
                return f"finished on attempt {self.tracker.attempt}"
            except SupervisionError as error:
                self.__supervise__(error)  # a clean exit is reported only to the call
            finally:
                await procs.stop()
            decision = await self.decisions.get()
            if decision.final:
                return str(decision)
            print(decision, flush=True)
            await asyncio.sleep(decision.delay)


if __name__ == "__main__":
    print(this_proc().spawn("supervisor", Supervisor).run.call_one().get())
