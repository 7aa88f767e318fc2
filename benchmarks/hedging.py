"""What a `Hedge` does to a slow tail, and the load that it adds: in virtual time, and against a real server."""

import asyncio
import math
import random
import time

import grpc

import holdoff
from benchmarks import grpc_server
from benchmarks.measuring import Ratio, policy, race
from holdoff.adapters.grpc import retrying_channel
from holdoff.testing import VirtualClock

WORKERS, MEDIAN = 64, 0.1
SEEDS = (9101, 9102, 9103)  # the hedge was not tuned on these
TARGETS = {0.99: 1 / 10, 0.999: 1 / 25}
MOST_LOAD = 1.05


async def latencies(call, count, workers, now):
    numbers, took = iter(range(count)), []

    async def work():
        for number in numbers:
            began = now()
            await call(number)
            took.append(now() - began)

    await asyncio.gather(*(work() for _ in range(workers)))
    return took


def play(hedge, seed, count, deviation, slowdown=lambda number: 1):
    """Each call's latency with no hedge and with one, and the numbers of the calls that were copied."""
    rng, sent, copied = random.Random(seed), set(), []
    plain = [grpc_server.latency(rng, MEDIAN, deviation) * slowdown(number) for number in range(count)]

    @holdoff.retry(policy(hedge))
    async def call(number):
        if number in sent:
            copied.append(number)
            return await asyncio.sleep(grpc_server.latency(rng, MEDIAN, deviation) * slowdown(number))
        sent.add(number)
        return await asyncio.sleep(plain[number])

    clock = VirtualClock()
    return plain, clock.run(latencies(call, count, WORKERS, clock.now)), copied


def percentile(took, share):
    return sorted(took)[math.ceil(share * len(took)) - 1]


def compare(work, plain, hedged, load, targets, margin):
    figures, rows = {}, []
    for share, target in targets.items():
        name, (before, after) = f"{work}, p{share * 100:g}", (percentile(took, share) for took in (plain, hedged))
        figures[f"{name}, in ms"] = {"no hedge": before * 1000, "hedged": after * 1000}
        rows.append(Ratio(name, "no hedge", after / before, target, margin))
    figures[f"{work}, in %"] = {"more load": (load - 1) * 100}
    return figures, [*rows, Ratio(f"{work}, load", "no hedge", load, MOST_LOAD, margin=1)]


def measure(short):
    figures, rows = {}, []
    count, seeds = (20_000, SEEDS[:1]) if short else (30_000, SEEDS)
    for deviation in (0.25,) if short else (0.25, 0.5):
        runs = [play(holdoff.Hedge(), seed, count, deviation) for seed in seeds]
        plain, hedged, copied = ([each for run in runs for each in run[part]] for part in range(3))
        more = compare(f"hedge, sigma {deviation}", plain, hedged, 1 + len(copied) / len(plain), TARGETS, margin=1)
        figures, rows = figures | more[0], rows + more[1]
    slow = range(count // 10, count // 5)
    for name, hedge in (("learned", holdoff.Hedge()), ("fixed", holdoff.Hedge("200ms"))):
        *_, copied = play(hedge, seeds[0], slow.stop, 0.25, lambda number: 10 if number in slow else 1)
        load = 1 + sum(number in slow for number in copied) / len(slow)
        figures[f"hedge, {name}, in a slowdown, in %"] = {"more load": (load - 1) * 100}
        saved = hedge.burst / len(slow)  # which it spends once, as the slowdown begins
        rows.append(Ratio(f"hedge, {name}, load in a slowdown", "no hedge", load, MOST_LOAD, 1 + saved / MOST_LOAD))
    return figures, rows


def measure_cost(rounds):
    """A call that answers in time, and so is never copied."""

    def batch(under):
        call = holdoff.retry(under)(asyncio.sleep)

        async def calls():
            for _ in range(1000):
                await call(0)
            return 1000

        return lambda: asyncio.run(calls())

    costs = race({"no hedge": batch(policy()), "hedged": batch(policy(holdoff.Hedge("1s")))}, rounds)
    return {"async call that yields once": costs}, []


def measure_grpc(short):
    count = 2000 if short else 4000

    async def run(under, target):
        options = [("grpc.enable_http_proxy", 0)]
        async with retrying_channel(under, grpc.aio.insecure_channel, target, options=options) as channel:
            await channel.channel_ready()
            get = channel.unary_unary(grpc_server.METHOD)
            took = await latencies(lambda number: get(grpc_server.TAKE_TIME), count, 32, time.monotonic)
            return took, int(await get(grpc_server.TAKE_TIME)) / (count + 1)

    results = []
    for under in (policy(), policy(holdoff.Hedge())):
        with grpc_server.running(SEEDS[0]) as target:
            results.append(asyncio.run(run(under, target)))
    (plain, _), (hedged, load) = results
    figures, rows = compare("hedge, real gRPC", plain, hedged, load, {0.99: 1 / 10}, margin=5)
    rows[-1].margin = 1 + holdoff.Hedge().burst / count
    return figures, rows
