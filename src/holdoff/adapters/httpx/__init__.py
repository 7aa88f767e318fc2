"""Transports for httpx and httpx2, that retry a request when the policy says so and it is safe to send again.

Neither library is imported here. Each request is handled with the one that made it.
"""

from holdoff.adapters.httpx.libraries import require_one
from holdoff.adapters.httpx.transports import AsyncRetryTransport, RetryTransport, install

__all__ = ["AsyncRetryTransport", "RetryTransport", "install"]

require_one()
