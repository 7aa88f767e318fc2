from holdoff import Deadline, RetryQueue, TokenBucket
from tests.support import Handler, policy, virtual


@virtual
async def test_an_items_deadline_runs_from_its_first_attempt_however_long_a_gate_held_it(clock):
    bucket, handler = TokenBucket("1/h"), Handler(clock)
    assert bucket.try_acquire()
    async with RetryQueue(policy(bucket, Deadline(5)), handler) as queue:
        assert await queue.submit("a") == "a"
    assert round(clock.now()) == 3600
