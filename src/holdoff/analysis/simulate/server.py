"""The server that steady traffic meets: a quota, then a queue for its slots, and calls whose length varies."""

import heapq
import math
from collections.abc import Sequence
from random import Random

import attrs

from holdoff.analysis.simulate import errors
from holdoff.analysis.simulate.models import ROUNDING, Behaviour, Model
from holdoff.analysis.simulate.workloads import SHORTEST_ATTEMPT, Traffic
from holdoff.core.classify import Classify


class Stages:
    """A value that changes in equal stages of a run. The last stage has no end."""

    def __init__(self, values: Sequence[float], until: float) -> None:
        self._values, self._length = values, until / len(values)

    def at(self, now: float) -> float:
        return self._values[self._index(now)]

    def next_change(self, now: float) -> float:
        following = self._index(now) + 1
        return following * self._length if following < len(self._values) else math.inf

    def _index(self, now: float) -> int:
        return min(int((now + ROUNDING) / self._length), len(self._values) - 1)


class Bucket:
    """A quota that saves up one second's worth, and starts full."""

    def __init__(self, rate: Stages) -> None:
        self._rate, self._tokens, self._stamp = rate, math.inf, 0.0

    def take(self, now: float) -> bool:
        rate = self._rate.at(now)
        self._tokens, self._stamp = min(self._tokens + (now - self._stamp) * rate, max(rate, 1)), now
        allowed = self._tokens >= 1 - ROUNDING
        self._tokens -= allowed
        return allowed


class Windows:
    """A quota that starts afresh in each fixed window."""

    def __init__(self, rate: Stages, length: float) -> None:
        self._rate, self._length = rate, length
        self._window, self._room = -1, 0.0

    def take(self, now: float) -> bool:
        if (window := int((now + ROUNDING) / self._length)) != self._window:
            self._window, self._room = window, self._room % 1 + self._rate.at(now) * self._length
        allowed = self._room >= 1
        self._room -= allowed
        return allowed


class Slots:
    """Serves calls in order of arrival. It does the work even if the caller has timed out."""

    def __init__(self, count: Stages) -> None:
        self._count, self._last_start = count, 0.0
        self._busy_until: list[float] = []  # a heap

    def wait(self, now: float, work: float) -> float:
        """Queue a call, and return how long it waits for a slot."""
        busy, start = self._busy_until, max(now, self._last_start)
        while busy and (busy[0] <= start or len(busy) >= self._count.at(start)):
            if busy[0] <= start:
                heapq.heappop(busy)
            else:
                start = min(busy[0], self._count.next_change(start))
        heapq.heappush(busy, start + work)
        self._last_start = start
        return start - now


class Server(Model):
    """A client here is one call. Each worker begins another as soon as its last has ended."""

    def __init__(self, traffic: Traffic, classify: Classify, seed: int) -> None:
        super().__init__(traffic.processes * traffic.workers, traffic.latency, seed)
        self._traffic, self._random = traffic, Random(f"server {seed}")
        self._refusal = attrs.evolve(traffic.error or errors.THROTTLE.choose(classify), retry_after=traffic.retry_after)
        self.failures = {"error": self._refusal} if traffic.quota or traffic.stray else {}
        self._quota: Bucket | Windows | None = None
        if traffic.quota:
            rate = Stages(traffic.quota, traffic.until)
            self._quota = Windows(rate, traffic.window) if traffic.window else Bucket(rate)
        self._slots = Slots(Stages(traffic.slots, traffic.until)) if traffic.slots else None
        self._next_other = self._random.expovariate(traffic.others) if traffic.others else math.inf
        self._work: dict[int, float] = {}  # of each call's latest attempt
        self._wanted = 0.0  # seconds of work whose caller got the answer
        self._accepted = 0
        self._began: dict[int, float] = {}
        self.latencies: list[float] = []  # of the attempts that succeeded

    def attempt(self, client: int, number: int, now: float) -> Behaviour:
        traffic = self._traffic
        while self._next_other <= now:
            self._serve(self._next_other)
            self._next_other += self._random.expovariate(traffic.others)
        if (traffic.stray and self._random.random() < traffic.stray) or (served := self._serve(now)) is None:
            return Behaviour(traffic.latency, self._refusal)
        waits, self._work[client] = served
        self._began[client] = now
        return Behaviour(waits + self._work[client], work=self._work[client])

    def decided(self, client: int, behaviour: Behaviour, began: float) -> None:
        self._work[client], self._began[client] = behaviour.work, began

    def ended(self, client: int, now: float, *, succeeded: bool) -> None:
        work, began = self._work.pop(client, 0.0), self._began.pop(client, now)
        if succeeded and work:
            self._wanted, self._accepted = self._wanted + work, self._accepted + 1
            self.latencies.append(now - began)

    def recovery(self) -> None:
        return None

    def used(self) -> float | None:
        """The share of the quota or of the slots' time, whichever is larger, that went to calls that succeeded."""
        traffic = self._traffic
        spent = ((self._accepted, traffic.quota), (self._wanted, traffic.slots))
        return max((got * len(had) / sum(had) / traffic.until for got, had in spent if had), default=None)

    def _serve(self, now: float) -> tuple[float, float] | None:
        """A call's wait for a slot and its own length, or None if it is over the quota."""
        if self._quota and not self._quota.take(now):
            return None
        traffic, random = self._traffic, self._random
        work = traffic.latency * (random.lognormvariate(0, traffic.variation) if traffic.variation else 1)
        if traffic.slow and random.random() < traffic.slow:
            work *= random.uniform(traffic.slow_by[0], traffic.slow_by[-1])
        work = max(work, SHORTEST_ATTEMPT)
        return self._slots.wait(now, work) if self._slots else 0.0, work
