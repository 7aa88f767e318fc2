"""One opening of a queue: its entries, and the workers that come and go as entries become ready."""

import asyncio
import contextlib
import contextvars

from holdoff import clock
from holdoff.drivers import hosts, within
from holdoff.drivers.queue.entries import Entries, Entry
from holdoff.drivers.queue.worker import Job, Worker
from holdoff.drivers.raising import shield_from_anyio
from holdoff.engine.scheduler import Scheduler


class Pool:
    """Belongs to the event loop on which it is made."""

    def __init__(self, job: Job, max_workers: int, max_size: int) -> None:
        self._job, self._max_workers = job, max_workers
        self.loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._context.run(within.limits.set, ())  # its workers serve other callers than the one who opened it
        self._changed = asyncio.Event()
        self._scheduler = Scheduler[Entry](
            hosts.QUEUE, max_workers, self._spawn, self.loop.call_soon_threadsafe, clock.call_later
        )
        self.entries = Entries(self._scheduler, max_size, self._changed)
        self.workers: dict[asyncio.Task[None], Worker] = {}
        self._aside: set[asyncio.Task[None]] = set()  # workers that do not count against the most

    async def join(self) -> None:
        await asyncio.sleep(0)  # lets tasks that were just made to submit do so
        while self.entries or self.workers or self.entries.want_room:
            self._changed.clear()
            await self._changed.wait()
            await asyncio.sleep(0)

    async def close(self) -> None:
        """Cancel every entry, and wait until each handler has unwound, even if this task is cancelled meanwhile."""
        self._max_workers, cancelled = 0, None
        self.entries.close()
        for worker in self.workers.values():
            worker.cancel()
        while self.workers:
            try:
                with shield_from_anyio() if cancelled else contextlib.nullcontext():
                    await asyncio.wait(self.workers)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled

    def stats(self) -> tuple[str, dict[str, int]]:
        running, waiting = sum(worker.running for worker in list(self.workers.values())), self._scheduler.waiting
        ready = max(0, len(self.entries) - waiting - running)
        return self._job.source.current.name, {"ready": ready, "waiting": waiting, "running": running}

    def set_aside(self, task: "asyncio.Task[None]") -> None:
        """Give a worker's place to another. It finishes its attempt, and takes no more."""
        self._aside.add(task)
        self.workers[task].is_leaving = True
        if self._scheduler.has_ready():
            self._spawn()

    def _spawn(self) -> None:
        if len(self.workers) - len(self._aside) < self._max_workers:
            worker = Worker(self._job, self.entries)
            worker.task = self.loop.create_task(worker.work(), context=self._context.copy())
            self.workers[worker.task] = worker
            worker.task.add_done_callback(self._worker_ended)

    def _worker_ended(self, task: "asyncio.Task[None]") -> None:
        del self.workers[task]
        self._aside.discard(task)
        if self._scheduler.has_ready():
            self._spawn()
        if not (self.workers or self.entries):
            self._changed.set()
