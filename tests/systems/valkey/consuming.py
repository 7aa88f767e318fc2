"""What the tests of the two consumers share."""

import time

import pytest

from tests.servers.http_server import reply

# More retries than either framework allows by default.
SETTINGS = {"HOLDOFF_POLICY__HTTP__TOTAL": "6", "HOLDOFF_POLICY__HTTP__BACKOFF__INITIAL": "1ms"}

situations = pytest.mark.parametrize(
    ("statuses", "requests", "succeeds"),
    [([503, 502, 200], 3, True), ([503], 7, False), ([404], 1, False)],
    ids=["recovers", "never recovers", "fatal"],
)


def throttle_once(web):
    """Asks for a wait of a second. Returns a list, which gains the time of each request."""

    def timed(answer):
        return lambda handler: (times.append(time.monotonic()), answer(handler))

    times = []
    web.answer(timed(reply(429, headers={"Retry-After": "1"})), timed(reply(200)))
    return times
