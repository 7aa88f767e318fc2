"""Where drivers differ on purpose. Anything that is not here is the same in all of them.

What a driver merely cannot express, such as progress in a plain function, is its `can` in drivers.py.
"""

KEEP_THEIR_WORK = {"queue", "queue_block", "executor", "reconciler", "flyte", "simulated_queue"}

# A caller is waiting for an answer, so a refused call gives up. Work that a controller keeps would be lost.
WAIT_WHEN_REFUSED = KEEP_THEIR_WORK

# A caller's time runs from the call. Kept work may queue for long, and that is no reason to drop it untried.
DEADLINE_FROM_FIRST_ATTEMPT = KEEP_THEIR_WORK

# The limit stands in for the SDK's, which counts children and not enqueues: a child has its slot until it ends.
KEEP_SLOT_IN_BACKOFF = {"flyte"}

# The SDK does not interrupt an enqueue that is on its way, so that attempt holds its gates until it is answered.
FINISH_A_CANCELLED_ATTEMPT = {"flyte"}

# An item passes the gates just before its task begins. If it is cancelled in between, aiolimiter takes no token back.
ASK_BEFORE_THEIR_TASK = {"queue", "queue_block", "flyte"}

# They can run two sends at once. tests/drivers/test_hedging.py has the others' refusal.
HEDGE = {"acall", "retry_async", "retry_exposed", "queue", "queue_block"}
HEDGE |= {"httpx_async", "grpc_aio", "grpc_blocking", "grpc_future"}

# What the caller catches after a failure, after a fatal one, and when a breaker or the deadline let nothing be sent.
# A client raises what its own callers already catch.
ERRORS = {
    "plain": {"fail": "ConnectionError", "fatal": "KeyError", "breaker": "breaker:open", "deadline": "timeout:attempt"},
    "grpc": {"fail": "UNAVAILABLE", "fatal": "NOT_FOUND", "breaker": "UNAVAILABLE", "deadline": "DEADLINE_EXCEEDED"},
    "httpx": {"fail": "ReadError", "fatal": "KeyError", "breaker": "ConnectError", "deadline": "TimeoutException"},
    "flyte": {"fail": "UNAVAILABLE", "fatal": "NOT_FOUND"},  # as the cause of the SDK's error
    "stored": {"fail": "grpc:UNAVAILABLE", "fatal": "grpc:NOT_FOUND"},  # a failure's code: nothing of ours is raised
}
# A plug-in's refusal looks like a breaker's.
ERRORS["plain"]["fuse"], ERRORS["grpc"]["fuse"], ERRORS["httpx"]["fuse"] = "fuse:blown", "UNAVAILABLE", "ConnectError"
ERRORS["plain"]["stop"], ERRORS["httpx"]["stop"] = "stop:set", "ConnectError"
