"""What happens to the calls. A case takes a way to make clients, a server's size and a source of randomness."""

import asyncio
import math
import statistics
from dataclasses import dataclass

import httpx

import holdoff
from benchmarks.outcomes.servers import Roomy, Server, between, now, refusal, tier

LOAD = 0.7  # of the server's capacity
FAULT = 5  # seconds of health before a fault begins
HORIZON = 35  # seconds after a fault, within which recovery must come
TAIL = 10  # seconds for which calls go on arriving uncounted, so that the last counted ones meet the same load
OUTAGE = 30  # seconds


@dataclass
class Call:
    began: float
    ended: float
    succeeded: bool


async def timed(client, server):
    began = now()
    try:
        await client(server)
    except httpx.HTTPError:
        return Call(began, now(), False)
    return Call(began, now(), True)


async def traffic(call, rate, seconds, random):
    """The results of `call()`, which is begun at random, `rate` times a second."""
    tasks, due = [], now()
    while (due := due + random.expovariate(rate)) < seconds:
        await asyncio.sleep(due - now())
        tasks.append(asyncio.create_task(call()))
    return await asyncio.gather(*tasks)


def begun(calls, start, end):
    return [call for call in calls if start <= call.began < end]


def success(calls):
    return 100 * sum(call.succeeded for call in calls) / len(calls) if calls else 100


def until_all_succeed(calls):
    return max(call.ended for call in calls) if success(calls) == 100 else math.inf


async def recovery(clients, server, random):
    """Seconds from the end of a 10 s fault until, for good, 95% of each second's new calls succeed."""
    end = FAULT + 10
    calls = await traffic(
        lambda: timed(random.choice(clients), server), LOAD * server.capacity, end + HORIZON + TAIL, random
    )
    bad = [second for second in range(HORIZON) if success(begun(calls, end + second, end + second + 1)) < 95]
    seconds = max(bad, default=-1) + 1
    return math.inf if seconds == HORIZON else seconds


async def stall(make, size, random, processes=1):
    return await recovery([make() for _ in range(processes)], Server(size, stall=(FAULT, FAULT + 10)), random)


async def stall_until_well(make, size, random):
    """Seconds from the stall's end until the last attempt fails. This shows a relapse that retries would hide."""
    client, server, end = make(), Server(size, stall=(FAULT, FAULT + 10)), FAULT + 10
    await traffic(lambda: timed(client, server), LOAD * size, end + HORIZON, random)
    return max(server.failed_at - end, 0) if server.failed_at < end + HORIZON - 1 else math.inf


async def refusals(make, size, random):
    return await recovery([make()], Server(size, refuses=between(FAULT, FAULT + 10)), random)


async def outage(make, size, random, tiers=1):
    """Attempts that reach a dead server, for each call."""
    first = last = Server(size, refuses=lambda: True)
    for _ in range(tiers - 1):
        first = tier(make(), first)
    client = make()
    calls = await traffic(lambda: timed(client, first), LOAD * size, OUTAGE, random)
    return last.attempts / len(calls)


async def blip(make, size, random):
    client, server = make(), Server(size, refuses=between(FAULT, FAULT + 1))
    calls = await traffic(lambda: timed(client, server), LOAD * size, FAULT + 1 + TAIL, random)
    return success(begun(calls, FAULT, FAULT + 1))


async def flaky(make, size, random, failing):
    client, server = make(), Server(size, refuses=lambda: random.random() < failing)
    return success(await traffic(lambda: timed(client, server), LOAD * size, 60, random))


async def together(client, count, outage):
    """Calls that all begin as an outage does, at a server with room for them."""
    server = Roomy(refuses=between(0, outage))
    return await asyncio.gather(*(timed(client, server) for _ in range(count)))


async def fan_out(make, size, random):
    return success(await together(make(), 1000, 0.3))


async def fan_out_time(make, size, random):
    return until_all_succeed(await together(make(), 1000, 0.3))


async def workers(make, size, random):
    return success(await together(make(retries=5, backoff=1), 200, 12))


async def time_to_fail(make, size, random):
    client, server = make(), Server(size, refuses=lambda: True)
    calls = await traffic(lambda: timed(client, server), LOAD * size, OUTAGE, random)
    return statistics.median(call.ended - call.began for call in calls)


async def dead_host(make, size, random, hangs):
    """Success at four live hosts, where a tenth of attempts fail. A fifth host gets as many calls."""
    client = make()
    dead = Server(size, stall=(0, math.inf), backlog=math.inf) if hangs else Roomy(refuses=lambda: True)
    hosts = [dead, *(Roomy(refuses=lambda: random.random() < 0.1) for _ in range(4))]

    async def call():
        host = random.choice(hosts)
        return host, await timed(client, host)

    return success([call for host, call in await traffic(call, LOAD * size, 60, random) if host is not dead])


async def batch(make, random):
    """20 workers take 2,000 inputs, of which a tenth always fail. So do a tenth of the attempts at the rest."""
    client, good, bad = make(), Roomy(refuses=lambda: random.random() < 0.1), Roomy(refuses=lambda: True)
    inputs = iter([bad if random.random() < 0.1 else good for _ in range(2000)])

    async def work():
        return [(server, await timed(client, server)) for server in inputs]

    by_worker = await asyncio.gather(*(work() for _ in range(20)))
    return [call for calls in by_worker for server, call in calls if server is good]


async def bad_inputs(make, size, random):
    return success(await batch(make, random))


async def bad_inputs_time(make, size, random):
    await batch(make, random)
    return now()


async def polls(make, random):
    """1,000 jobs end within a minute, and each is polled every second or two. How late each is seen, if it is."""
    waits = holdoff.Backoff(2, max=2)
    client = make(retries=100, backoff=waits, read_result=lambda is_ready: not is_ready)

    async def poll(ready_at):
        async def is_ready():
            await asyncio.sleep(0.02)
            return now() >= ready_at

        return now() - ready_at if await client(is_ready) else math.inf

    return await asyncio.gather(*(poll(random.uniform(10, 60)) for _ in range(1000)))


async def pollers(make, size, random):
    return 100 * statistics.mean(late < math.inf for late in await polls(make, random))


async def pollers_delay(make, size, random):
    return sorted(await polls(make, random))[989]


async def long_calls(make, size, random, failing):
    """A call begins every 2 s, and each attempt takes a minute to succeed or to fail."""
    client = make()

    async def server():
        await asyncio.sleep(60)
        if random.random() < failing:
            raise refusal()

    return success(await traffic(lambda: timed(client, server), 0.5, 3600, random))


async def restart(make, size, random):
    """200 calls that take a minute are cut off halfway, as their server restarts. It is back at once."""
    client = make()

    async def server():
        is_cut_off = now() < 30
        await asyncio.sleep(30 - now() if is_cut_off else 60)
        if is_cut_off:
            raise refusal()

    return until_all_succeed(await asyncio.gather(*(timed(client, server) for _ in range(200))))
