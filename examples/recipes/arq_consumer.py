"""Run it with REDIS_URL set: arq arq_consumer.Settings"""

import os

import arq
import httpx
from arq.connections import RedisSettings

import holdoff

policy = holdoff.load().policy("http")


async def fetch(context, url):
    try:
        async with httpx.AsyncClient() as client:
            return (await client.get(url)).raise_for_status().text
    except Exception as error:
        decision = policy.decide(error, attempt=context["job_try"])
        if decision.action == "retry":
            raise arq.Retry(defer=decision.delay) from error
        raise


class Settings:
    functions = (fetch,)
    max_tries = 100  # above the policy's limit; it still ends a job that kills its worker each time
    redis_settings = RedisSettings.from_dsn(os.environ["REDIS_URL"])
