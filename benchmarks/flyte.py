"""How long 200 healthy actions take behind 40 failing ones: the stock Flyte SDK, then the same SDK under holdoff.

Run it in an environment that has flyte (and uvicorn, unless it is 2.0.0b30): python benchmarks/flyte.py
The stock workers sleep through each backoff, so the harm grows as the waits do. One wave of healthy actions comes
with the failing ones, and one when their waits have reached 8 s. Exits 1 unless that one ends 10 times sooner.
"""

import asyncio
import logging
import os
import sys
import time
from pathlib import Path

os.environ["DO_NOT_TRACK"] = "1"
sys.path.remove(str(Path(__file__).resolve().parent))  # or `import flyte` would find this file
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import flyte

import holdoff.adapters.flyte
from tests.systems.flyte.backend import Backend, action

FAILING, HEALTHY = 40, 200
WAVES = (0, 16)  # seconds into the outage
TARGET = 10


async def seconds_for_each_wave() -> list[float]:
    """From a wave's first submit until the controller has seen all of it complete."""
    with Backend() as backend:
        backend.answer = lambda name, nth: "UNAVAILABLE" if name.startswith("failing") else None
        controller, outage_began, seconds = backend.controller(), time.monotonic(), []
        failing = [asyncio.create_task(controller.submit_action(action(f"failing-{n}"))) for n in range(FAILING)]
        for wave in WAVES:
            await asyncio.sleep(outage_began + wave - time.monotonic())
            began = time.monotonic()
            await asyncio.gather(*(controller.submit_action(action(f"healthy-{wave}-{n}")) for n in range(HEALTHY)))
            seconds.append(time.monotonic() - began)
        if len(backend.landed) != HEALTHY * len(WAVES) or any(task.done() for task in failing):
            sys.exit(
                f"{len(backend.landed)} actions landed, and {sum(task.done() for task in failing)} stopped failing"
            )
        await controller.stop()
        return seconds


def main() -> int:
    logging.disable()  # for both
    stock = asyncio.run(asyncio.wait_for(seconds_for_each_wave(), 120))
    holdoff.adapters.flyte.install(holdoff.load(env={}).policy("flyte-sdk"))
    ours = asyncio.run(asyncio.wait_for(seconds_for_each_wave(), 120))
    print(f"flyte {flyte.__version__}: {HEALTHY} healthy actions, while {FAILING} keep failing")
    for wave, before, after in zip(WAVES, stock, ours, strict=True):
        print(f"  {wave:2} s into the outage: stock {before:4.1f} s, holdoff {after:.1f} s, ratio {before / after:.1f}")
    if missed := stock[-1] / ours[-1] < TARGET:
        print(f"the last ratio is below the target of {TARGET}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
