"""One step under a `WindowLimit` that holds many failures, against the same step when it holds few."""

import itertools

from benchmarks.measuring import Ratio, race
from holdoff import Backoff, Classify, Failed, Policy, State, WindowLimit, read

FEW, MANY, STEPS = 4, 4000, 200


def batch(held):
    """A failure comes each second, as the oldest leaves the window, so the window stays exactly at its limit."""
    window = WindowLimit(held, per=held - 0.5)
    policy = Policy(Classify(transient=[ConnectionError]), window, Backoff(0.1), endless=["transient"])
    failed, state, seconds = Failed(read(ConnectionError("refused"))), State(), itertools.count(1.0)

    def run(steps=STEPS):
        nonlocal state
        for now in itertools.islice(seconds, steps):
            state, decision = policy.step(state, failed, now)
        _, one_too_many = policy.step(state, failed, now)
        assert (decision.action, one_too_many.action, one_too_many.count) == ("retry", "give_up", held + 1)
        return steps + 1

    run(held)
    return run


def measure(rounds):
    costs = race({f"{held:,} failures": batch(held) for held in (FEW, MANY)}, rounds)
    few, many = costs.values()
    return {"step under a window": costs}, [Ratio(f"step under a window at {MANY:,}", f"at {FEW}", many / few, None)]
