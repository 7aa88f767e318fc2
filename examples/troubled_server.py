"""A real grpc.aio server on loopback for the SDK controller. Its troubles come by call number."""

import time
from collections import Counter

import grpc
from grpc import StatusCode

OUTAGE, THROTTLING, LOST_REPLIES = range(200, 500), range(700, 850), range(1000, 1040)
NEWS = {
    0: "is taking actions",
    OUTAGE.start: "goes down: UNAVAILABLE",
    OUTAGE.stop: "is back",
    THROTTLING.start: "throttles: RESOURCE_EXHAUSTED, and asks for a wait of 300 ms",
    THROTTLING.stop: "stops throttling",
    LOST_REPLIES.start: "stores actions but loses its replies, so the retries are duplicates",
    LOST_REPLIES.stop: "is well again",
}


class TroubledServer:
    def __init__(self):
        self.stored, self.answers, self.times = set(), Counter(), []

    async def __aenter__(self):
        method = grpc.unary_unary_rpc_method_handler(self.enqueue, request_deserializer=bytes.decode)
        self.server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("demo.Queue", {"Enqueue": method})]
        )
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        await self.server.start()
        return self

    async def __aexit__(self, *error):
        await self.server.stop(grace=1)

    async def enqueue(self, action, context):
        call = len(self.times)
        self.times.append(time.monotonic())
        if call in NEWS:
            print(f"{self.times[-1] - self.times[0]:4.1f}s  the server {NEWS[call]}", flush=True)
        code, details = self.answer(action, call)
        self.answers[code.name] += 1
        if code is StatusCode.RESOURCE_EXHAUSTED:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", "300")])
        context.set_code(code)
        context.set_details(details)
        return b""

    def answer(self, action, call):
        if call in OUTAGE:
            return StatusCode.UNAVAILABLE, "the database is restarting"
        if call in THROTTLING:
            return StatusCode.RESOURCE_EXHAUSTED, "over quota"
        if " " in action:
            return StatusCode.INVALID_ARGUMENT, "a name cannot contain a space"
        if action in self.stored:
            return StatusCode.ALREADY_EXISTS if call % 2 else StatusCode.INTERNAL, f"{action} already exists"
        self.stored.add(action)
        return (StatusCode.UNAVAILABLE, "connection reset") if call in LOST_REPLIES else (StatusCode.OK, "")

    def report(self, limiter):
        calls, seconds = len(self.times), self.times[-1] - self.times[0]
        duplicates = self.answers["ALREADY_EXISTS"] + self.answers["INTERNAL"]
        print(f"The server holds {len(self.stored)} actions. It refused {duplicates} duplicates, which count as sent.")
        print(f"It answered {calls} calls:", ", ".join(f"{n} {code}" for code, n in self.answers.most_common()))
        if hasattr(limiter, "burst"):
            rate = (calls - limiter.burst) / seconds
            print(f"After a burst of {limiter.burst:g} they came at {rate:.0f}/s. The limit is {limiter.rate:g}/s.")
