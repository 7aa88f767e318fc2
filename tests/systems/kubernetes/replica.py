"""A reconciler in the test's own process."""

import asyncio
import inspect
import time

import holdoff
from holdoff import Reconciler
from holdoff.adapters.kubernetes import PodLauncher, ResourceStore
from tests.systems.kubernetes.cluster import API_VERSION, EXAMPLE, until

NO_WAIT = {"HOLDOFF_POLICY__TASK__BACKOFF": "0"}
POLICY = holdoff.load(EXAMPLE / "retry.toml", env=NO_WAIT).policy("task")


class Replica:
    """A controller with a client of its own, whose calls can be awaited from plain test code."""

    def __init__(self, runner, client, plural, template, options):
        self.run, self.client = runner.run, client
        self.store = ResourceStore(client, API_VERSION, plural)
        self.launcher = PodLauncher(self.store, template, **options)
        self.reconciler = Reconciler(POLICY, store=self.store, launcher=self.launcher, poll=0.02)

    def reconcile(self, key):
        return self.run(self.reconciler.reconcile(key))

    def finish(self, key):
        self.run(asyncio.wait_for(self.reconciler.run([key]), 90))
        return self.run(self.store.load(key)).state

    def before_requests(self, hook):
        send = self.client.call_api

        async def call_api(path, method, **options):
            if inspect.isawaitable(result := hook(method, path)):
                await result
            return await send(path, method, **options)

        self.client.call_api = call_api


class Controller:
    """A reconciler whose clock jumps over each wait."""

    def __init__(self, replica, policy):
        self.run, self.client, self.now = replica.run, replica.client, time.time()
        self.store = replica.store
        launcher = replica.launcher
        self.reconciler = Reconciler(policy, store=self.store, launcher=launcher, clock=lambda: self.now, poll=0.01)

    def work(self, key, seconds=float("inf")):
        """Reconcile for that long by its own clock, or until the work ends. Returns the state."""
        end = self.now + seconds

        def is_over():
            wait = self.run(self.reconciler.reconcile(key)).requeue_after
            self.now += wait or 0
            return wait is None or self.now >= end

        until(is_over, "the time is up or the work has ended")
        return self.run(self.store.load(key)).state


class Crash(BaseException):
    pass
