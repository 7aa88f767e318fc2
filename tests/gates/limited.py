"""Traffic through limiters, in virtual time."""

import asyncio

import holdoff


def policy_with(*gates, retries=1, **options):
    rules = holdoff.TotalLimit(retries), holdoff.Backoff(0, jitter="none")
    return holdoff.Policy(holdoff.Classify(transient=["http:429", ConnectionError]), *rules, *gates, **options)


def throttled(seconds):
    return holdoff.FailureError(holdoff.Failure("http:429", retry_after=seconds))


class Traffic:
    """Notes when each call starts, as (time, tag, cost)."""

    def __init__(self, clock):
        self._clock, self._began, self.starts = clock, clock.now(), []

    async def start(self, tag, cost=1):
        self.starts.append((self._clock.now() - self._began, tag, cost))

    def through(self, *gates):
        return holdoff.retry(policy_with(*gates), group=lambda tag, cost=1: tag, cost=lambda tag, cost=1: cost)(
            self.start
        )

    def flood(self, tag, *gates, workers=10):
        """Endless work, until the tasks are cancelled."""

        async def work(call):
            while True:
                await call(tag)

        return [asyncio.create_task(work(self.through(*gates))) for _ in range(workers)]

    def times(self, tag=None):
        return [at for at, whose, _ in self.starts if tag in (None, whose)]

    def assert_within(self, bucket, *tags):
        """No stretch of time holds more than the bucket allows, with its 10 ms for timers that fire late."""
        balance, last, most = bucket.burst, 0.0, bucket.burst + bucket.rate * 0.01
        for at, tag, cost in self.starts:
            if not tags or tag in tags:
                balance, last = min(most, balance + (at - last) * bucket.rate) - (cost if bucket.weighted else 1), at
                assert balance > -1e-6, f"{bucket.name} was overdrawn at {at}"


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
