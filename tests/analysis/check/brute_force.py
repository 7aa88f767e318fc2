"""Small random policies, and every history of them, found by trying everything on a grid of whole seconds.

It shares nothing with `check` but the step: no choice is left out for being pointless.
"""

import graphlib
import itertools

from holdoff import (
    Backoff,
    Classify,
    ConsecutiveLimit,
    Deadline,
    Failed,
    Failure,
    Policy,
    Schedule,
    State,
    TotalLimit,
    WindowLimit,
)
from holdoff.core.rule import memory_key

CODES = {"transient": "grpc:UNAVAILABLE", "system": "signal:KILL", "preempted": "pod:Evicted"}
LONGEST = 2  # seconds: no window is longer, and no reset needs more
SETTLED = 3  # failures, after which every series stays the same
# How long an attempt lasts, and for how much of that it had made progress.
ATTEMPTS = [(lasts, ran_for) for lasts in range(LONGEST + 1) for ran_for in (None, *range(lasts + 1))]


def random_policy(rng):
    kinds = list(CODES)[: rng.choice([1, 2, 2, 3])]

    def retries():
        return rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3])

    def seconds():
        return rng.randint(0, LONGEST)

    def backoff(**given):
        jitter = rng.choice(["none", "none", "equal", "full", "decorrelated"])
        scale = 2 if jitter == "equal" else 1
        initial, longest = scale * rng.randint(0, 1), scale * rng.randint(1, 3)
        return Backoff(initial, longest, 2, jitter, seconds(), restart_on_hint=rng.random() < 0.15, **given)

    def schedule(**given):
        delays = [rng.choice([0, 0, 1, 2]) for _ in range(rng.randint(1, SETTLED))]
        return Schedule(delays, reset_after=seconds(), **given)

    def total(**given):
        return TotalLimit(retries() + rng.choice([0, 0, 2]), **given)

    def deadline(**given):
        return Deadline(rng.randint(0, 6), **given)

    def consecutive(**given):
        return ConsecutiveLimit(retries(), seconds(), **given)

    def window(**given):
        return WindowLimit(retries(), rng.randint(1, LONGEST), **given)

    def some_kinds():
        return None if rng.random() < 0.5 else rng.sample(kinds, rng.randint(1, len(kinds)))

    makers = rng.choices([total, deadline, consecutive, window, backoff, schedule], k=rng.randint(0, 3))
    makers.append(rng.choice([total, deadline, deadline]))
    rules = [make(name=f"r{number}", only=some_kinds()) for number, make in enumerate(makers)]
    # The default backoff would leave the grid.
    if unpaced := [kind for kind in kinds if not any(rule.paces and rule.sees(kind) for rule in rules)]:
        rules.append(rng.choice([backoff, schedule])(name="pace", only=unpaced))
    return Policy(Classify(**{kind: CODES[kind] for kind in kinds}), *rules, endless=True)


class Histories:
    """The graph of all states that a policy can reach, with an edge for each retry."""

    def __init__(self, policy, draw=0.0):
        self.policy, self.draw = policy, draw
        self.kinds = [kind for kind, code in CODES.items() if policy.classify.kind(Failure(code)) == kind]
        self.edges, self.fired = {}, set()
        hints = (None, 0, 1) if any(getattr(rule, "restart_on_hint", False) for rule in policy.rules) else (None,)
        choices = [
            (lasts, Failed(Failure(CODES[kind], ran_for=ran_for, retry_after=hint)))
            for kind, (lasts, ran_for), hint in itertools.product(self.kinds, ATTEMPTS, (None,) if draw else hints)
        ]
        waiting = {(start := self._key(State())): State(since=0)}
        while waiting:
            key, state = waiting.popitem()
            self.edges[key] = set()
            for lasts, event in choices:
                after, decision = policy.step(state, event, (state.decision.retry_at or 0) + lasts, lambda: draw)
                if decision.action != "retry":
                    self.fired.add(decision.rule)
                    continue
                self.edges[key].add((reached := self._key(after), decision.kind, decision.delay))
                if reached not in self.edges:
                    waiting[reached] = after
        self.start = start

    def _key(self, state):
        """All that the future can depend on."""
        now = state.decision.retry_at or 0
        key = [state.decision.delay if self.draw else None]
        for rule in self.policy.rules:
            memory = state.memory.get(memory_key(rule))
            match rule:
                case TotalLimit():
                    key.append(sum(tally for kind, tally in state.tallies.items() if rule.sees(kind)))
                case Deadline():
                    key.append(min(now, rule.after))
                case WindowLimit():
                    key.append(tuple(now - at for at in memory or () if now - at < rule.per))
                case _:
                    key.append(min(memory or 0, SETTLED))
        return tuple(key)

    def longest(self, weigh):
        """The heaviest path from the start, or None if there is a cycle."""
        graph = {key: {reached for reached, _, _ in edges} for key, edges in self.edges.items()}
        most = {}
        try:
            for key in graphlib.TopologicalSorter(graph).static_order():
                most[key] = max((weigh(delay) + most[reached] for reached, _, delay in self.edges[key]), default=0)
        except graphlib.CycleError:
            return None
        return most[self.start]

    def endless_kinds(self):
        """The kinds that can be retried again and again: those with an edge that always leads to another."""
        return {kind for kind in self.kinds if self._recurs(kind)}

    def _recurs(self, kind):
        alive, before = set(self.edges), None
        while alive != before:
            before = alive
            alive = {key for key in before if any(k == kind and to in before for to, k, _ in self.edges[key])}
            while more := {key for key in before - alive if any(to in alive for to, _, _ in self.edges[key])}:
                alive |= more
        return bool(alive)
