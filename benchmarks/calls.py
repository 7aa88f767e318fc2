"""What a decorator adds to a call that succeeds, and to each retry: holdoff at its best, beside every peer."""

import holdoff
from benchmarks.batches import LOOP, MODES, no_sleeping, retrying, succeeding
from benchmarks.measuring import Ratio, policy, race
from benchmarks.peers import every_peer, hand_written


@no_sleeping()
def timings(decorators, rounds):
    return {
        f"{work}, {mode}": race({name: batch(it, mode) for name, it in decorators(mode).items()}, rounds)
        for work, batch in (("first call succeeds", succeeding), ("each retry", retrying))
        for mode in MODES
    }


def through_call(mode, calls=3000):
    """As `succeeding`, with no decorator."""
    under, call, acall = policy(), holdoff.call, holdoff.acall

    def works(argument):
        return argument

    async def works_async(argument):
        return argument

    def sync():
        for _ in range(calls):
            result = call(under, works, 1)
        return result * calls

    async def in_async():
        for _ in range(calls):
            result = await acall(under, works_async, 1)
        return result * calls

    return sync if mode == "sync" else lambda: LOOP.run_until_complete(in_async())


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
    for mode in MODES:
        peers = {name: succeeding(peer, mode) for name, peer in every_peer(mode).items()}
        work, peer_costs = f"call or acall succeeds, {mode}", figures[f"first call succeeds, {mode}"]
        fastest = min(peers, key=peer_costs.get)
        costs = figures[work] = race({"holdoff": through_call(mode), fastest: peers[fastest]}, rounds)
        ratios.append(Ratio(work, fastest, costs["holdoff"] / costs[fastest], 0.5))
    return figures, ratios
