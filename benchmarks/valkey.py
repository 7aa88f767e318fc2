"""The shared limiter against its set rate, and against a bare PING through redis-py.

    python benchmarks/valkey.py

It needs the redis extra, and valkey-server or redis-server on PATH, which it starts on loopback.
The exit status is 1 if a figure stays clearly below its target.
"""

import asyncio
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # for the tests' server and fleet

import redis.asyncio

import holdoff
from tests.systems.valkey.fleet import run_fleet
from tests.systems.valkey.server import Server

ROUNDS, CALLS = 21, 300
TRIES = 3  # a figure that misses is measured again, since other work on the machine only ever lowers it
NOISE = 0.8  # and it fails only below this share of its target


def share_of_set_rate(server, processes, rate, burst, seconds=4):
    """Tokens granted in the middle of a run, when the burst is long spent and every process is asking."""
    server.client.flushall()
    fleet = run_fleet(server.url, rate=rate, burst=burst, seconds=seconds, skews=(0,) * processes)
    start = min(process[0][0] for process in fleet) + 1
    granted = sum(start <= at < start + seconds - 1 for process in fleet for _, at in process) / (seconds - 1)
    return granted / rate, f"{granted:,.0f}/s of {rate:,}/s"


def against_ping(server, tasks=None):
    """Tokens that are always free, against PING. Rounds alternate, and the figure is the median of their ratios."""
    limiter = holdoff.SharedTokenBucket(10**9, 10**9, url=server.url, name="bench", timeout=20)
    client = redis.asyncio.from_url(server.url, protocol=2)

    async def in_turn(call):
        for _ in range(CALLS // tasks):
            await call()

    async def throughput(call):
        began = time.perf_counter()
        if tasks:
            await asyncio.gather(*(in_turn(call) for _ in range(tasks)))
        else:
            for _ in range(CALLS):
                call()
        return CALLS / (time.perf_counter() - began)

    async def rounds():
        pair = (limiter.acquire, client.ping) if tasks else (limiter.acquire_sync, server.client.ping)
        async with client:
            return [[await throughput(call) for call in pair] for _ in range(ROUNDS + 1)][1:]  # the first connects

    before, measured = server.scripts_run(), asyncio.run(rounds())
    assert server.scripts_run() - before == (ROUNDS + 1) * CALLS, "some tokens did not come from the server"
    tokens, pings = map(statistics.median, zip(*measured, strict=True))
    return statistics.median(ours / theirs for ours, theirs in measured), f"{tokens:,.0f}/s, PING {pings:,.0f}/s"


CASES = [
    ("set rate, 1 process, burst 1", 0.95, lambda server: share_of_set_rate(server, 1, 100, 1)),
    ("set rate, 8 processes, burst 20", 0.95, lambda server: share_of_set_rate(server, 8, 1000, 20)),
    ("PING, sync", 0.5, against_ping),
    ("PING, async, 1 task", 0.5, lambda server: against_ping(server, 1)),
    ("PING, async, 50 tasks", 0.5, lambda server: against_ping(server, 50)),
]


def main():
    failed = False
    with Server() as server:
        for name, target, measure in CASES:
            results = [measure(server)]
            while max(results)[0] < target and len(results) < TRIES:
                results.append(measure(server))
            ratio, detail = max(results)
            verdict = "ok" if ratio >= target else "low" if ratio >= target * NOISE else "FAILED"
            tries = f", best of {len(results)}" if len(results) > 1 else ""
            print(f"{name:<32} {ratio:5.2f}  target {target:.2f}  {verdict:<6} {detail}{tries}", flush=True)
            failed |= verdict == "FAILED"
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
