"""What a decorator adds to a call that succeeds, and to each retry: holdoff at its best, beside every peer."""

import holdoff
from benchmarks.batches import MODES, no_sleeping, retrying, succeeding
from benchmarks.measuring import Ratio, policy, race
from benchmarks.peers import every_peer, hand_written


@no_sleeping()
def timings(decorators, rounds):
    return {
        f"{work}, {mode}": race({name: batch(it, mode) for name, it in decorators(mode).items()}, rounds)
        for work, batch in (("first call succeeds", succeeding), ("each retry", retrying))
        for mode in MODES
    }


def measure(rounds):
    figures = timings(
        lambda mode: {"hand-written": hand_written, "holdoff": holdoff.retry(policy()), **every_peer(mode)}, rounds
    )
    ratios = []
    for work, costs in figures.items():
        fastest = min(costs.keys() - {"holdoff", "hand-written"}, key=costs.get)
        if work.startswith("first"):
            targets = {"hand-written": 2, fastest: 1 / 3}
        else:
            targets = {"tenacity": 1 / 3, fastest: None}
        ratios += [Ratio(work, name, costs["holdoff"] / costs[name], target) for name, target in targets.items()]
    return figures, ratios
