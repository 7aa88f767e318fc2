"""Kills real actors in the ways named on the command line, and prints what Monarch and holdoff said, as JSON."""

import asyncio
import json
import os
import signal
import sys
import time

from monarch._rust_bindings.monarch_hyperactor.supervision import SupervisionError
from monarch.actor import Actor, endpoint, this_host, this_proc

import holdoff
from holdoff.adapters.monarch import MeshTracker, read_failure


def policy():
    table = holdoff.Classify(system=["signal:KILL"], success=["exit:0"])
    return holdoff.Policy(table, holdoff.TotalLimit(2), holdoff.Backoff(0))


class Worker(Actor):
    @endpoint
    async def pid(self):
        return os.getpid()

    @endpoint
    async def die(self, how):
        match how:
            case "kill" | "term":
                os.kill(os.getpid(), signal.SIGKILL if how == "kill" else signal.SIGTERM)
            case "exit3" | "exit0":
                os._exit(int(how[-1]))
            case "sys.exit":
                sys.exit(3)
            case "raise":
                raise ValueError("the process this actor was running on failed: Killed(sig=9)")
            case "child":
                self.procs = this_host().spawn_procs(per_host={"procs": 1})
                self.child = self.procs.spawn("child", Worker)
                os.kill(await self.child.pid.call_one(), signal.SIGKILL)
        await asyncio.sleep(60)


class Witness(Actor):
    def __supervise__(self, failure):
        seen = {"text": str(failure)} if isinstance(failure, Exception) else {"text": failure.report()}
        seen["mesh_name"] = getattr(failure, "mesh_name", None)
        seen["read"] = (read := read_failure(failure)) and str(read)
        seen["decision"] = (decision := self.tracker.failed(failure)) and decision.action
        self.seen.append(seen)
        return True

    @endpoint
    async def watch(self, how, reports):
        """Two tracked meshes and an untracked one share two processes. Waits for that many reports."""
        self.tracker, self.seen = MeshTracker(policy()), []
        procs = this_host().spawn_procs(per_host={"procs": 2}, bootstrap=lambda: None)  # adds a hidden mesh
        names = self.tracker.name("workers"), self.tracker.name("logger"), "other"
        workers, *_ = meshes = [procs.spawn(name, Worker) for name in names]
        for mesh in meshes:
            await mesh.pid.call()
        try:
            if how == "idle":
                os.kill(await workers.slice(procs=1).pid.call_one(), signal.SIGKILL)
            elif how == "raise":
                workers.slice(procs=1).die.broadcast(how)  # with no caller to take the error, the actor fails
            else:
                await workers.slice(procs=1).die.call_one(how)
        except SupervisionError as error:
            self.__supervise__(error)
        patience = time.monotonic() + 30
        while len(self.seen) < reports and time.monotonic() < patience:
            await asyncio.sleep(0.05)
        await procs.stop()
        return {"seen": self.seen, "next_attempt": self.tracker.attempt}


class Neighbours(Actor):
    """Two trackers give their meshes one name, and the second's process is killed."""

    def __supervise__(self, failure):
        for tracker in self.trackers:
            tracker.failed(failure)
        return True

    @endpoint
    async def watch(self):
        self.trackers = [MeshTracker(policy()), MeshTracker(policy())]
        procs = [this_host().spawn_procs(per_host={"procs": 1}) for _ in self.trackers]
        meshes = [
            each.spawn(tracker.name("workers"), Worker) for each, tracker in zip(procs, self.trackers, strict=True)
        ]
        pids = [await mesh.pid.call_one() for mesh in meshes]
        os.kill(pids[1], signal.SIGKILL)
        patience = time.monotonic() + 30
        while self.trackers[1].attempt == 1 and time.monotonic() < patience:
            await asyncio.sleep(0.05)
        for each in procs:
            await each.stop()
        return [tracker.attempt for tracker in self.trackers]


class Caller(Actor):
    def __supervise__(self, failure):
        return True  # the pending call gets the failure too

    @endpoint
    async def run(self, how):
        try:
            async for attempt in holdoff.attempts(policy()):
                with attempt:
                    procs = this_host().spawn_procs(per_host={"procs": 1})
                    try:
                        await procs.spawn("workers", Worker).die.call_one(how)
                    finally:
                        await procs.stop()
        except SupervisionError as error:
            gave_up = holdoff.why(error)
            return [gave_up.rule, gave_up.attempts, str(gave_up.failure)]


if __name__ == "__main__":
    if sys.argv[1] == "watch":
        print(json.dumps(this_proc().spawn("witness", Witness).watch.call_one(sys.argv[2], int(sys.argv[3])).get()))
    elif sys.argv[1] == "neighbours":
        print(json.dumps(this_proc().spawn("neighbours", Neighbours).watch.call_one().get()))
    else:
        print(json.dumps(this_proc().spawn("caller", Caller).run.call_one(sys.argv[2]).get()))
