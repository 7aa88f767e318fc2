"""The drivers, each behind the same few calls: `start` one piece of work, `cancel` it, and read how it `ended`."""

import asyncio
import contextlib
import contextvars
import threading
import time
from concurrent.futures import Future
from typing import NamedTuple

import holdoff
from holdoff.testing import MemoryLauncher, MemoryStore
from tests.contract.differences import ERRORS
from tests.contract.service import FATAL, INTERRUPT, OK, PROGRESS, await_for, status_of, wait_for


class Ended(NamedTuple):
    how: str
    rule: str | None = None
    attempts: int | None = None
    error: str | None = None


SUCCEEDED, CANCELLED = Ended("succeeded"), Ended("cancelled")


class Driver:
    """By default the work is the coroutine `call`, in a task.

    `can` says what the driver is able to express:

    on_retry, on_give_up   it has that hook
    progress               an attempt can report progress
    cancel                 the work can be cancelled wherever it is, and not only from inside an attempt or a hook
    loop                   it waits on the test's own event loop
    close, add             it is a stream, or a queue
    within                 `holdoff.within` limits its retries
    stop                   its caller can `stop` it, so that it gives up
    """

    name = None
    can = frozenset({"on_retry", "on_give_up", "cancel", "loop", "within", "stop"})
    errors = ERRORS["plain"]
    group = "the group"
    blocks = False  # it runs in a thread
    remote = False  # its attempts cross a socket, which takes real time
    only_cancels = False  # it differs from another entry only in how it is cancelled
    soon = 0.01  # real seconds: a short wait
    threads = ()  # parts of the names of threads that are not holdoff's

    def __init__(self, rig):
        self.rig, self.policy, self.service = rig, rig.policy, rig.service
        hooks = {name: self._hook(name) for name in ("on_retry", "on_give_up") if name in self.can}
        self.hooks = hooks if rig.case.hooks else {}
        self.options = self.hooks | ({"stop": threading.Event()} if "stop" in rig.case.situation.needs else {})

    async def open(self, stack):
        """Make what outlives the work, such as a channel. `stack` closes it after the last check."""

    def start(self):
        """Returns an asyncio future of the work's result."""
        return asyncio.ensure_future(self.call())

    def cancel(self, work):
        work.cancel()

    async def stop(self):
        self.options["stop"].set()

    def ended(self, work):
        if work.cancelled() or self.is_cancel(work.exception()):
            return CANCELLED
        if (error := work.exception()) is None:
            return SUCCEEDED if work.result() == OK else work.result()
        if (why := holdoff.why(error)) is None:
            raise error
        return Ended("gave up", why.rule, why.attempts, self.name_of(error))

    def tasks(self):
        return asyncio.all_tasks()

    def is_cancel(self, error):
        return isinstance(error, KeyboardInterrupt)

    def name_of(self, error):
        return error.failure.code if isinstance(error, holdoff.FailureError) else type(error).__name__

    async def attempt(self, progress=None):
        return act(await await_for(self.service.begin()), progress)

    def _hook(self, name):
        async def hook(*arguments):
            await await_for(self.rig.hear(name))

        return (lambda *arguments: wait_for(self.rig.hear(name))) if self.blocks else hook


class Blocking(Driver):
    """The work is the function `call`, in a thread."""

    can, blocks = frozenset({"on_retry", "on_give_up", "within", "stop"}), True

    def start(self):
        def run():
            try:
                result.set_result(self.call())
            except BaseException as error:
                result.set_exception(error)

        (result := Future()).set_running_or_notify_cancel()
        # A daemon, since a case that fails may leave it stuck.
        threading.Thread(target=contextvars.copy_context().run, args=[run], name="caller", daemon=True).start()
        return as_work(result)

    def cancel(self, work):
        self.service.release(INTERRUPT)

    def attempt(self, progress=None):
        return act(wait_for(self.service.begin()), progress)


def as_work(future):
    work = asyncio.wrap_future(future)
    work.add_done_callback(lambda done: done.cancelled() or done.exception())  # or a later test's log would have it
    return work


def act(answer, progress=None):
    if answer == PROGRESS:
        progress()
    if answer != OK:
        raise KeyError if answer == FATAL else ConnectionError
    return OK


class Retry(Driver):
    name = "retry_async"

    def call(self):
        return holdoff.retry(self.policy, group=lambda: self.group, **self.options)(self.attempt)()


class RetrySync(Blocking):
    name, call = "retry_sync", Retry.call


class RetryLambda(Driver):
    """Not known to be async until it is called, so it is refused an `AsyncLimiter` as a sync function is."""

    name, can = "retry_lambda", Driver.can - {"loop"}

    async def open(self, stack):
        await self._wrap(holdoff.retry(on=()), lambda: asyncio.sleep(0))()  # an earlier call, from the same place

    def _wrap(self, decorate, attempt):
        return decorate(lambda: attempt())

    def start(self):
        wrapped = self._wrap(holdoff.retry(self.policy, group=lambda: self.group, **self.options), self.attempt)
        try:
            return asyncio.ensure_future(wrapped())  # called here, so that a cancel can come before the task runs
        except holdoff.FailureError as refusal:
            (work := asyncio.Future()).set_exception(refusal)
            return work

    def _hook(self, name):
        """A first call that is refused has not shown itself to be async, so it may not await `on_give_up`."""
        return super()._hook(name) if name == "on_retry" else lambda *arguments: self.rig.hear(name).result()


class RetryExposed(Driver):
    name, can = "retry_exposed", Driver.can | {"progress"}

    def call(self):
        async def work():
            return await self.attempt(holdoff.current_attempt().progress)

        return holdoff.retry(self.policy, group=lambda: self.group, expose_attempt=True, **self.options)(work)()


class Acall(Driver):
    name, can, group = "acall", frozenset({"cancel", "loop", "within"}), None

    def call(self):
        return holdoff.acall(self.policy, lambda: self.attempt())


class Call(Blocking):
    name, can, group = "call", frozenset({"within"}), None

    def call(self):
        return holdoff.call(self.policy, self.attempt)


class Attempts(Driver):
    name, can = "attempts_async", Driver.can | {"progress"}

    async def call(self):
        async for attempt in holdoff.attempts(self.policy, group=self.group, **self.options):
            with attempt:
                result = await self.attempt(attempt.progress)
        return result


class AttemptsSync(Blocking):
    name, can = "attempts_sync", Blocking.can | {"progress"}

    def call(self):
        for attempt in holdoff.attempts(self.policy, group=self.group, **self.options):
            with attempt:
                result = self.attempt(attempt.progress)
        return result


class Stream(Driver):
    name, can = "stream_async", Driver.can | {"progress", "close"}
    closes_early = False

    async def call(self):
        stream = holdoff.stream(self._connect, self.policy, group=self.group, after_items="reconnect", **self.options)
        async with contextlib.aclosing(aiter(stream)) as items:
            async for _ in items:
                if self.closes_early:
                    return CANCELLED
        return OK

    async def _connect(self, resume):
        if (answer := await await_for(self.service.begin())) == PROGRESS:
            yield "item"
        act(answer, lambda: None)


class StreamSync(Blocking):
    name, can = "stream_sync", Blocking.can | {"progress", "close"}
    closes_early = False

    def call(self):
        stream = holdoff.stream(self._connect, self.policy, group=self.group, after_items="reconnect", **self.options)
        with contextlib.closing(iter(stream)) as items:
            for _ in items:
                if self.closes_early:
                    return CANCELLED
        return OK

    def _connect(self, resume):
        if (answer := wait_for(self.service.begin())) == PROGRESS:
            yield "item"
        act(answer, lambda: None)


class Queue(Driver):
    """Cancels the `submit`. The queue stays open, so that closing it cannot hide what an item left behind."""

    name, can = "queue", Driver.can - {"within", "stop"} | {"progress", "add"}

    async def open(self, stack):
        self.queue = await stack.enter_async_context(self._new_queue())

    def call(self):
        return self.queue.submit("item")

    def _new_queue(self):
        return holdoff.RetryQueue(self.policy, self._handle, group=lambda item: self.group, **self.hooks)

    async def _handle(self, item):
        return await self.attempt(lambda: self.queue.attempt(item).progress())


class QueueBlock(Queue):
    """Cancels the task whose `async with` block the queue is."""

    name, can, only_cancels = "queue_block", Driver.can - {"within", "stop"}, True

    async def open(self, stack):
        pass

    async def call(self):
        async with self._new_queue() as self.queue:
            self.queue.add("item")  # unlike a `submit`, nothing but leaving the block cancels this
        return OK


class Executor(Blocking):
    """Cancels the future. An attempt cannot be cancelled, so that is interrupted. The executor stays open."""

    name, can, threads = "executor", Blocking.can - {"stop"} | {"cancel", "progress"}, ("RetryExecutor",)

    async def open(self, stack):
        self.executor = holdoff.RetryExecutor(self.policy, group=lambda: self.group, expose_attempt=True, **self.hooks)
        stack.callback(self.executor.shutdown, cancel_futures=True)

    def start(self):
        self.future = self.executor.submit(lambda: self.attempt(holdoff.current_attempt().progress))
        return as_work(self.future)

    def cancel(self, work):
        while self.future.running() and not self.service.hanging:  # an attempt that has been answered is about to end
            time.sleep(0.001)
        if not self.future.cancel():
            self.service.release(INTERRUPT)


class Reconciler(Driver):
    name, errors = "reconciler", ERRORS["stored"]
    can = frozenset({"on_give_up", "progress", "cancel", "loop"})

    async def call(self):
        store, launcher = SlowStore(), ScriptedLauncher(self.service)
        await store.add("key")
        reconciler = holdoff.Reconciler(
            self.policy, store=store, launcher=launcher, poll=self.rig.soon / 10, group=lambda key: self.group
        )
        await reconciler.run(["key"], on_end=self._on_end if self.hooks else None)
        decision = (await store.load("key")).state.decision
        if decision.action == "done":
            return OK
        return Ended("gave up", decision.rule, decision.attempts, decision.failure and decision.failure.code)

    async def _on_end(self, key, decision):
        if decision.action != "done":
            await self.hooks["on_give_up"]()


class SlowStore(MemoryStore):
    async def save(self, key, data, *, version):
        await asyncio.sleep(0)  # so that a cancel can come between a launch and its record
        return await super().save(key, data, version=version)


class ScriptedLauncher(MemoryLauncher):
    def __init__(self, service):
        super().__init__()
        self.service, self.answer, self.seen_running = service, None, False

    async def launch(self, key, attempt):
        if (key, attempt) not in self.launched:
            self.answer, self.seen_running = self.service.begin(), False
        await super().launch(key, attempt)
        await asyncio.sleep(0)

    async def observe(self, key, attempt):
        if self.alive(key) and self.answer.done():
            answer = self.answer.result()
            if answer == PROGRESS:
                self.progress(key)
            # Progress is learnt in two ways: an attempt is seen running, or is found to have run.
            if answer == PROGRESS and attempt % 2 and not self.seen_running:
                self.seen_running = True
            else:
                self.end(key, None if answer == OK else holdoff.Failure(f"grpc:{status_of(answer)}"))
        return await super().observe(key, attempt)


IN_PROCESS = [Call, Acall, RetrySync, Retry, RetryLambda, RetryExposed, AttemptsSync, Attempts, StreamSync, Stream]
IN_PROCESS += [Queue, QueueBlock, Executor, Reconciler]
