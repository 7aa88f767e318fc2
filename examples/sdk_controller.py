"""An SDK controller: 20 workers send 1,000 actions to a gRPC server that has a bad day.

Usage: python examples/sdk_controller.py examples/retry.toml
"""

import asyncio
import logging
import sys

import grpc
from troubled_server import TroubledServer

import holdoff


async def send_all(policy, address, actions):
    # gRPC's own retries would multiply the policy's.
    async with grpc.aio.insecure_channel(address, options=[("grpc.enable_retries", 0)]) as channel:
        enqueue = channel.unary_unary("/demo.Queue/Enqueue", request_serializer=str.encode)
        async with holdoff.RetryQueue(policy, enqueue, workers=20) as queue:
            return await asyncio.gather(*map(queue.submit, actions), return_exceptions=True)


async def main(policy_file):
    policy = holdoff.load(policy_file).policy("enqueue")
    actions = [f"action-{number}" for number in range(1000)]
    actions[100] = "invalid action"

    async with TroubledServer() as server:
        outcomes = await send_all(policy, server.address, actions)

    failed = [(action, why) for action, outcome in zip(actions, outcomes, strict=True) if (why := holdoff.why(outcome))]
    print(f"\n{len(actions) - len(failed)} actions were sent, and {len(failed)} gave up.")
    for action, why in failed[:5]:
        print(f"  {action!r} gave up by rule {why.rule} on attempt {why.attempts}: {why.failure}")
    server.report(policy.gates.get("limiter"))


if __name__ == "__main__":
    logging.getLogger("holdoff").setLevel(logging.ERROR)  # give-ups are printed above
    asyncio.run(main(sys.argv[1]))
