"""Other decorators, each set up to retry `ConnectionError` 20 times, with exponential backoff and jitter."""

import asyncio
import random
import time

import backoff
import grit
import nopanic
import opnieuw
import pyresilience
import redress
import stamina
import tenacity
from google.api_core import retry as google


def hand_written(function):
    def sync(*args, **kwargs):
        attempt = 0
        while True:
            try:
                return function(*args, **kwargs)
            except ConnectionError:
                if attempt == 20:
                    raise
                time.sleep(min(0.1 * 2**attempt, 30) * random.uniform(0.5, 1))
            attempt += 1

    async def in_async(*args, **kwargs):
        attempt = 0
        while True:
            try:
                return await function(*args, **kwargs)
            except ConnectionError:
                if attempt == 20:
                    raise
                await asyncio.sleep(min(0.1 * 2**attempt, 30) * random.uniform(0.5, 1))
            attempt += 1

    return in_async if asyncio.iscoroutinefunction(function) else sync


def resilient(on=(ConnectionError,), **features):
    retry = pyresilience.RetryConfig(max_attempts=21, delay=0.1, retry_on=on)
    return pyresilience.resilient(retry=retry, **features)


def google_retry(mode):
    """It has no limit on attempts, only a deadline."""
    retry = google.Retry if mode == "sync" else google.AsyncRetry
    return retry(google.if_exception_type(ConnectionError), initial=0.1, maximum=30, timeout=10**6)


def every_peer(mode):
    return {
        "tenacity": tenacity.retry(
            retry=tenacity.retry_if_exception_type(ConnectionError),
            stop=tenacity.stop_after_attempt(21),
            wait=tenacity.wait_random_exponential(0.1, 30),
            reraise=True,
        ),
        "stamina": stamina.retry(on=ConnectionError, attempts=21, timeout=None),
        "backoff": backoff.on_exception(backoff.expo, ConnectionError, max_tries=21, max_value=30),
        "opnieuw": opnieuw.retry(
            retry_on_exceptions=ConnectionError, max_calls_total=21, retry_window_after_first_call_in_seconds=10**6
        ),
        "redress": redress.retry(
            classifier=lambda error: (
                redress.ErrorClass.TRANSIENT if isinstance(error, ConnectionError) else redress.ErrorClass.PERMANENT
            ),
            max_attempts=21,
        ),
        "pyresilience": resilient(),
        "google-api-core": google_retry(mode),
        "nopanic": nopanic.retry(21, on=ConnectionError, backoff=nopanic.backoff.full_jitter(base=0.1, cap=30)),
        "grit-toolkit": grit.retry(21, on=ConnectionError, wait=grit.jitter(grit.expo(0.1, cap=30), 0.1)),
    }
