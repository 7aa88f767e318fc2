"""What becomes of each attempt under a workload. A model serves one run of one policy."""

import hashlib
import math
import struct
from random import Random
from typing import NamedTuple

import attrs

from holdoff.analysis.simulate import errors
from holdoff.analysis.simulate.workloads import SHORTEST_ATTEMPT, Fleet, Outage, outage_end
from holdoff.core.classify import Classify
from holdoff.core.failure import Failure

ROUNDING = 1e-7  # added to a time before it is placed: a limiter's 200th wait of 5ms must not end in second 0


class Behaviour(NamedTuple):
    """How an attempt goes unless a time-out cuts it short. The times are from its start."""

    lasts: float
    failure: Failure | None = None
    progress_after: float = math.inf
    work: float = 0.0  # of `lasts`, the time in a server's slot


class Model:
    """The base of the models. A client is known by its place in `arrivals`, which is the same for every policy."""

    failures: dict[str, Failure]  # by the setting that gives it; only those that can occur

    def __init__(self, clients: int, spread: float, seed: int) -> None:
        draw = Random(f"arrivals {seed}").random
        self.arrivals = sorted(spread * draw() for _ in range(clients))

    def attempt(self, client: int, number: int, now: float) -> Behaviour:
        raise NotImplementedError

    def decided(self, client: int, behaviour: Behaviour, began: float) -> None:
        """Note which send of a hedged attempt counts."""

    def progressed(self, client: int, now: float) -> None:
        """Note that the attempt is doing real work."""

    def failed(self, client: int, now: float) -> None:
        """Note that the attempt has failed, by itself or by a time-out."""

    def ended(self, client: int, now: float, *, succeeded: bool) -> None:
        """Note that the work has succeeded, or been given up on."""

    def recovery(self) -> float | None:
        """The time to recover, once the run is over. None if there was nothing to recover from, or it never did."""
        raise NotImplementedError


class Service(Model):
    """Serves the first `capacity` attempts of each second, unless it is down."""

    def __init__(self, outage: Outage, classify: Classify, seed: int) -> None:
        super().__init__(outage.clients, outage.spread, seed)
        error = outage.error or errors.UNAVAILABLE.choose(classify)
        down, full = (
            failure if outage.retry_after is None else attrs.evolve(failure, retry_after=outage.retry_after)
            for failure in (error, outage.overload_error or error)
        )
        self.failures = {"error": down, "overload_error": full} if outage.overload_error else {"error": down}
        self._left = None
        if outage.timeout is not None:
            self.failures["timeout"] = errors.TIME_OUT.choose(classify)
            self._left = Behaviour(outage.timeout, self.failures["timeout"])
        self._outage, self._up_at = outage, outage_end(outage)
        self._served, self._full = Behaviour(outage.latency), Behaviour(outage.latency, full)
        self._down = Behaviour(max(outage.latency, outage.hang), down)
        self._second, self._room = -1, 0
        self._settled_at, self._seen_back = self._up_at, False
        # Those who arrive before the service is back, or fail later, and have yet to end.
        self._affected = {client for client, at in enumerate(self.arrivals) if at < self._up_at}

    def attempt(self, client: int, number: int, now: float) -> Behaviour:
        answer = self._answer(now)
        return self._left if self._left and self._left.lasts < answer.lasts else answer

    def _answer(self, now: float) -> Behaviour:
        outage = self._outage
        if outage.down_at <= now + ROUNDING < self._up_at:
            return self._down
        self._seen_back = now + ROUNDING >= self._up_at
        if (second := int(now + ROUNDING)) != self._second:
            self._second, self._room = second, int((second + 1) * outage.capacity) - int(second * outage.capacity)
        self._room -= 1
        return self._served if self._room >= 0 else self._full

    def failed(self, client: int, now: float) -> None:
        self._affected.add(client)

    def ended(self, client: int, now: float, *, succeeded: bool) -> None:
        if not succeeded or client in self._affected:
            self._affected.discard(client)
            self._settled_at = max(self._settled_at, now)

    def recovery(self) -> float | None:
        """The time from the outage's end until every client that it affected has succeeded or given up."""
        if self._affected or not (self._outage.down_for and self._seen_back):
            return None
        return self._settled_at - self._up_at


class QueueingService(Service):
    """Serves attempts in order, even those whose callers have left, and refuses them once its backlog is full.

    In its outage it stalls. So it keeps a clock of working time, which stands still meanwhile.
    """

    def __init__(self, outage: Outage, classify: Classify, seed: int) -> None:
        super().__init__(outage, classify, seed)
        self._free_at = 0.0  # in working time
        self._last_troubled = self._last_served = 0.0  # the latest arrivals of such clients

    def _answer(self, now: float) -> Behaviour:
        outage = self._outage
        worked = min(now, outage.down_at) + max(now - self._up_at, 0.0)
        start = max(self._free_at, worked)
        if start - worked + ROUNDING >= outage.backlog and start > worked:
            return self._full
        self._free_at = start + 1 / outage.capacity
        stalled = outage.down_for if start >= outage.down_at else 0.0
        return Behaviour(max(start + stalled - now, 0.0) + outage.latency)

    def failed(self, client: int, now: float) -> None:
        self._last_troubled = max(self._last_troubled, self.arrivals[client])

    def ended(self, client: int, now: float, *, succeeded: bool) -> None:
        if succeeded:
            self._last_served = max(self._last_served, self.arrivals[client])
        else:
            self.failed(client, now)

    def recovery(self) -> float | None:
        """The time from the stall's end until, for good, new clients succeed at their first attempt.

        It takes a second of such clients to show that, since any storm ends when clients stop arriving.
        """
        since = max(self._last_troubled, self._up_at)
        return since - self._up_at if self._outage.down_for and self._last_served >= since + 1 else None


class Cluster(Model):
    """Runs jobs. A job's nth attempt draws the same under every policy, so differences are the policies' own."""

    def __init__(self, fleet: Fleet, classify: Classify, seed: int) -> None:
        super().__init__(fleet.jobs, fleet.spread, seed)
        self._crash = fleet.crash_error or errors.CRASH.choose(classify)
        self._preemption = fleet.preemption_error or errors.PREEMPTION.choose(classify)
        self.failures = {}
        if fleet.crash_rate or fleet.broken:
            self.failures["crash_error"] = self._crash
        if fleet.preemption_rate:
            self.failures["preemption_error"] = self._preemption
        self._fleet, self._seed = fleet, seed
        self._broken = set(Random(f"broken {seed}").sample(range(fleet.jobs), round(fleet.jobs * fleet.broken)))
        self._saved = [0.0] * fleet.jobs
        self._running_since: dict[int, float] = {}
        self._down_since: dict[int, float] = {}
        self._downtime, self._recoveries = 0.0, 0

    def attempt(self, client: int, number: int, now: float) -> Behaviour:
        fleet = self._fleet
        # A hash is many times cheaper than seeding a generator for each attempt.
        bits = struct.unpack("<4Q", hashlib.blake2s(b"%d %d %d" % (self._seed, client, number)).digest())
        preempted, crashes = _time_to(fleet.preemption_rate, bits[0]), _time_to(fleet.crash_rate, bits[1])
        crashes = fleet.startup + (0.0 if client in self._broken else crashes)
        finishes = fleet.startup + fleet.work - self._saved[client]
        if preempted < min(crashes, finishes):
            return Behaviour(max(preempted, SHORTEST_ATTEMPT), self._preemption, fleet.startup)
        return Behaviour(min(crashes, finishes), self._crash if crashes < finishes else None, fleet.startup)

    def progressed(self, client: int, now: float) -> None:
        self._running_since[client] = now
        if client in self._down_since:
            self._downtime += now - self._down_since.pop(client)
            self._recoveries += 1

    def failed(self, client: int, now: float) -> None:
        ran_for = now - self._running_since.pop(client, now)
        if every := self._fleet.checkpoint:
            self._saved[client] += ran_for - ran_for % every
        self._down_since.setdefault(client, now)

    def recovery(self) -> float | None:
        """The mean time from a failure until the job runs again."""
        return self._downtime / self._recoveries if self._recoveries else None


def _time_to(rate: float, bits: int) -> float:
    """The wait for an event that comes at random at this rate, from 64 random bits."""
    return -math.log((bits + 1) / 2**64) / rate if rate else math.inf
