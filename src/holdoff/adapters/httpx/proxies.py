"""Warning of a client whose proxy and retrying transport do not work together.

A client sends proxied requests through transports of its own, and never calls ours. So only its constructor can tell,
and that is wrapped. The wrapper reads the arguments, and changes nothing.
"""

import functools
import urllib.request
import warnings
import weakref
from typing import Any

_CURE = "give the proxy to the transport that sends: RetryTransport(policy, httpx.HTTPTransport(proxy=...))"
_watched: "weakref.WeakSet[type]" = weakref.WeakSet()


class Watched:
    """A retrying transport."""

    _transport: Any = None  # the one that it was given to send with


def watch(client_class: Any) -> None:
    if not isinstance(client_class, type) or client_class in _watched:  # a test may have put a mock in its place
        return
    _watched.add(client_class)
    _warn_when_made(client_class)


def _warn_when_made(client_class: Any) -> None:
    make = client_class.__init__

    @functools.wraps(make)
    def make_and_warn(self: object, *args: Any, **settings: Any) -> None:
        make(self, *args, **settings)
        if problem := _problem(settings):
            warnings.warn(f"holdoff: {problem}; {_CURE}", stacklevel=2)

    client_class.__init__ = make_and_warn


def _problem(settings: dict[str, Any]) -> str | None:
    transport, mounts = settings.get("transport"), settings.get("mounts") or {}
    if not (ours := [each for each in (transport, *mounts.values()) if isinstance(each, Watched)]):
        return None
    for name in "proxy", "proxies":  # the second is from before httpx 0.28
        if settings.get(name):
            if isinstance(transport, Watched) and "all://" not in mounts:
                return f"the client's {name}= goes round the retrying transport, so nothing is retried"
            return None
    if not settings.get("trust_env", True):
        return None
    variables = urllib.request.getproxies_environment()
    for scheme in ("https", "http", "all") if variables.get("no") != "*" else ():
        if scheme not in variables:
            continue
        if transport is None and f"{scheme}://" not in mounts and isinstance(mounts.get("all://"), Watched):
            return f"{scheme.upper()}_PROXY goes round the retrying transport, so its requests are not retried"
        if any(each._transport is None for each in ours):
            return f"{scheme.upper()}_PROXY is not used by the retrying transport, which connects directly"
    return None
