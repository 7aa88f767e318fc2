"""Clients with endless work against a quota, in virtual time.

The server is the simulator's, and the gates are real. The engine is left out, since it would make two million attempts
ten times as slow. Of a client's waiting workers only the first asks its gate, as the others would get no other answer.
"""

import types
from collections import deque
from random import Random

import attrs
from botocore.exceptions import CapacityNotAvailableError
from botocore.retries import adaptive, bucket, throttling

import holdoff
from holdoff.analysis.simulate.events import Events
from holdoff.analysis.simulate.server import Server

SUCCESS, THROTTLED = holdoff.Outcome(True, "success"), holdoff.Outcome(False, "throttled")
FIRST_WAIT, LONGEST_WAIT = 0.1, 10


@attrs.define(slots=False)
class Botocore(holdoff.Gate, holdoff.Permit):
    """botocore's own limiter, put together as its `register_retry_handler` does, on a clock that we move."""

    role = "limiter"

    def __attrs_post_init__(self):
        time = self.time = types.SimpleNamespace(now=0.0, current_time=lambda: time.now)
        tokens = self.tokens = bucket.TokenBucket(max_rate=1, clock=time)
        self.limiter = adaptive.ClientRateLimiter(
            rate_adjustor=throttling.CubicCalculator(starting_max_rate=0, start_time=0.0),
            rate_clocker=adaptive.RateClocker(time),
            token_bucket=tokens,
            throttling_detector=types.SimpleNamespace(is_throttling_error=lambda kind: kind == "throttled"),
            clock=time,
        )
        tokens.acquire = lambda: bucket.TokenBucket.acquire(tokens, block=False)  # it would sleep in real time

    def admit(self, request, now):
        self.time.now = now
        try:
            self.limiter.on_sending_request(request)
        except CapacityNotAvailableError:
            return holdoff.Wait((1 - self.tokens.available_capacity) / self.tokens.max_rate + 1e-9)
        return self

    def release(self, request, outcome, now):
        self.time.now = now
        self.limiter.on_receiving_response(kind=outcome.kind)


class NoGate(holdoff.Gate):
    def admit(self, request, now):
        return holdoff.Permit()


CONTENDERS = {"holdoff": holdoff.AdaptiveRate, "botocore": Botocore, "plain backoff": NoGate}


class Client:
    """A worker that is refused backs off exponentially, with equal jitter, and never gives up."""

    def __init__(self, gate, server, events, random):
        self.gate, self.server, self.events, self.random = gate, server, events, random
        self.ready, self.asks_at = deque(), 0.0
        self.served = self.refused = 0

    def begin(self, attempt):
        request = holdoff.Request()
        request.attempt = attempt
        self.ready.append(request)
        self.nudge()

    def nudge(self):
        """Ask the gate now, since an answer may have changed its rate, unless a worker is about to ask anyway."""
        if not 0 < self.asks_at - self.events.now < 0.01:
            self.ask()

    def ask(self, _=None):
        events, now = self.events, self.events.now
        while self.ready:
            answer = self.gate.admit(self.ready[0], now)
            if isinstance(answer, holdoff.Wait):
                if not now < self.asks_at <= now + answer.seconds + 1e-5:
                    self.asks_at = now + answer.seconds
                    events.at(self.asks_at, self.ask, None)
                return
            request = self.ready.popleft()
            request.started_at = now
            behaviour = self.server.attempt(id(request), request.attempt, now)
            events.at(now + behaviour.lasts, self.answered, (request, answer, behaviour.failure))

    def answered(self, sent):
        (request, permit, failure), now = sent, self.events.now
        permit.release(request, THROTTLED if failure else SUCCESS, now)
        self.server.ended(id(request), now, succeeded=not failure)
        if failure is None:
            self.served += 1
            return self.begin(1)
        self.refused += 1
        wait = min(FIRST_WAIT * 2 ** min(request.attempt - 1, 20), LONGEST_WAIT) * self.random.uniform(0.5, 1)
        self.events.at(now + wait, self.begin, request.attempt + 1)
        return self.nudge()


@attrs.frozen
class Use:
    """Percentages."""

    used: float | None
    refused: float
    fairness: float  # what the client that got least got, over the mean
    served: int


def run(make_gate, seed, **settings):
    traffic = holdoff.Traffic(latency=0.02, variation=0.25, **settings)
    server, events, random = Server(traffic, holdoff.Classify(throttled="http:429"), seed), Events(), Random(seed)
    clients = [Client(make_gate(), server, events, random) for _ in range(traffic.processes)]
    for index, at in enumerate(server.arrivals):
        events.at(at, clients[index % len(clients)].begin, 1)
    events.run(traffic.until, lambda: None)
    served, refused = sum(client.served for client in clients), sum(client.refused for client in clients)
    fairness = min(client.served for client in clients) * len(clients) / served
    used = server.used()
    return Use(used and 100 * used, 100 * refused / (served + refused), 100 * fairness, served)
