"""A plain scheduler to hold the limiters against. It sees every waiter and every count, and uses none of holdoff."""

import asyncio
import math
from typing import NamedTuple

ROUNDING = 1e-6


class Rate(NamedTuple):
    name: str
    rate: float
    burst: float
    weighted: bool
    per_group: bool
    pause_on_hint: bool


class Slots(NamedTuple):
    name: str
    limit: int
    per_group: bool


class Job(NamedTuple):
    number: int
    limits: tuple[Rate | Slots, ...]
    group: int
    cost: float
    true_cost: float
    seconds: float
    hint: float  # with which its first attempt is throttled, or 0


class Bucket:
    def __init__(self, limit):
        self.limit, self.empty_at, self.paused_until = limit, -math.inf, -math.inf

    def tokens(self, job):
        return job.cost if self.limit.weighted else 1

    def room_at(self, job):
        return self.empty_at + self.tokens(job) / self.limit.rate

    def unused_from(self):
        """Until it is full, it loses nothing. Timers may be late, so it holds 10 ms more."""
        return self.empty_at + self.limit.burst / self.limit.rate + 0.01

    def take(self, tokens, now, spare=0.0):
        rate = self.limit.rate
        self.empty_at = max(self.empty_at, now - self.limit.burst / rate - spare) + tokens / rate

    def start(self, job, now, spare):
        self.take(self.tokens(job), now, spare)

    def end(self, job, hint, now):
        if hint and self.limit.pause_on_hint:
            self.paused_until = max(self.paused_until, now + hint)
        elif self.limit.weighted and not hint:
            self.take(job.true_cost - job.cost, now, 0.01)
        if self.paused_until > now:
            self.empty_at = max(self.empty_at, self.paused_until - (0 if self.limit.weighted else 1 / self.limit.rate))


class Pool:
    def __init__(self, limit):
        self.free = limit.limit

    def room_at(self, job=None):
        return -math.inf if self.free > 0 else math.inf

    unused_from = room_at

    def start(self, job, now, spare):
        self.free -= 1

    def end(self, job, hint, now):
        self.free += 1


class Counts(dict):
    """The bucket or pool of each limit, or of each of its groups."""

    def of(self, job):
        return [self[limit, job.group if limit.per_group else None] for limit in job.limits]

    def __missing__(self, key):
        return self.setdefault(key, (Bucket if isinstance(key[0], Rate) else Pool)(key[0]))


class Reference:
    """Oldest first, a waiter starts if all of its limits have room, and no older waiter is short at one of them."""

    def __init__(self, attempt):
        self._attempt, self._counts, self._waiters, self._timer = attempt, Counts(), [], None
        self._loop = asyncio.get_running_loop()

    async def __call__(self, job):
        for hint in (job.hint, 0) if job.hint else (0,):
            self._waiters.append((job, counts := self._counts.of(job), started := asyncio.Event()))
            self._schedule()
            await started.wait()
            await self._attempt(job)
            for count in counts:
                count.end(job, hint, self._loop.time())
            self._schedule()
            await asyncio.sleep(hint)

    def _schedule(self):
        now, short, soonest = self._loop.time(), set(), math.inf
        for waiter in list(self._waiters):
            job, counts, started = waiter
            if lacking := [count for count in counts if count not in short and count.room_at(job) > now + ROUNDING]:
                soonest = min(soonest, *(count.room_at(job) for count in lacking))
                short.update(lacking)
            elif short.isdisjoint(counts):
                for count in counts:
                    count.start(job, now, 0.0)
                self._waiters.remove(waiter)
                started.set()
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_at(soonest, self._schedule) if soonest < math.inf else None
