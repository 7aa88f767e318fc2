"""One process of a fleet. It takes tokens as fast as it may, and prints when it asked for each and when it got it.

python client.py CONFIG sync|async SECONDS SKEW
"""

import asyncio
import json
import sys
import time

AT_LEAST = 10  # tokens, however little of the machine this process gets

true_time = time.monotonic  # one clock for all processes of a machine
config, mode, seconds, skew = sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4])
true_utc = time.time
time.time, time.monotonic = lambda: true_utc() + skew, lambda: true_time() + skew

import holdoff  # noqa: E402

policy, grants = holdoff.load(config).policy("p"), []


def take_sync():
    while (asked := true_time()) < end or len(grants) < AT_LEAST:
        grants.append((asked, holdoff.retry(policy)(true_time)()))


@holdoff.retry(policy)
async def attempt():
    return true_time()


async def take_async():
    while (asked := true_time()) < end or len(grants) < AT_LEAST:
        grants.append((asked, await attempt()))


async def take_in_tasks():
    await asyncio.gather(*(take_async() for _ in range(3)))


print("ready", flush=True)
sys.stdin.readline()
end = true_time() + seconds
take_sync() if mode == "sync" else asyncio.run(take_in_tasks())
print(json.dumps(grants))
