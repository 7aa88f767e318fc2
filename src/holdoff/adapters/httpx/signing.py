"""`auth=` for a transport. A client signs once, above its transport, so a retry would carry an old signature."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

_FIRST_URL = "holdoff.first_url"  # an extension, since those are all that httpx carries along a redirect


def check(auth: object) -> None:
    is_pair = isinstance(auth, tuple) and len(auth) == 2
    is_function = callable(auth) and not isinstance(auth, type) and not inspect.iscoroutinefunction(auth)
    is_flow = hasattr(auth, "sync_auth_flow") and not isinstance(auth, type)
    if not (auth is None or is_pair or is_function or is_flow):
        wanted = "an httpx.Auth, a plain function that returns the signed request, or a name and password"
        raise TypeError(f"auth: expected {wanted}, not {type(auth).__name__}")


def auth_for(library: Any, auth: Any, request: Any) -> Any:
    """`auth` as an `Auth`. None after a redirect to another origin, to which httpx too gives no credentials."""
    if (first := request.extensions.get(_FIRST_URL)) is None:
        request.extensions = {**request.extensions, _FIRST_URL: request.url}
    elif not _may_follow(first, request.url):
        return None
    if isinstance(auth, tuple):
        return library.BasicAuth(*auth)
    if hasattr(auth, "sync_auth_flow"):
        return auth
    flow = library.Auth()
    flow.auth_flow = lambda request: (yield auth(request))
    return flow


def send_signed(library: Any, auth: Any, request: Any, send: Callable[[Any], Any]) -> Any:
    """One attempt. A flow may take several requests, to answer a challenge or to fetch a token."""
    if getattr(auth, "requires_request_body", False):
        request.read()
    with contextlib.closing(auth.sync_auth_flow(copy_of(library, request))) as flow:
        outgoing = next(flow)
        while True:
            response = send(outgoing)
            try:
                try:
                    outgoing = flow.send(response)
                except StopIteration:
                    return response
                response.read()
            except BaseException:
                response.close()
                raise


async def send_signed_async(library: Any, auth: Any, request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    if getattr(auth, "requires_request_body", False):
        await request.aread()
    async with contextlib.aclosing(auth.async_auth_flow(copy_of(library, request))) as flow:
        outgoing = await anext(flow)
        while True:
            response = await send(outgoing)
            try:
                try:
                    outgoing = await flow.asend(response)
                except StopAsyncIteration:
                    return response
                await response.aread()
            except BaseException:
                await response.aclose()
                raise


def copy_of(library: Any, request: Any) -> Any:
    """Copy a request. Signing changes it, and one signature must not end up under the next."""
    copy = library.Request(request.method, request.url, headers=request.headers, stream=request.stream)
    copy.extensions = request.extensions  # whose time-outs are changed back once the response has begun
    if isinstance(request.stream, library.ByteStream):
        copy.read()  # gives it `content`
    return copy


def _may_follow(first: Any, url: Any) -> bool:
    """Whether credentials may follow a redirect: to the same origin, or from HTTP to HTTPS on the usual ports.

    A URL's port is None if it is the scheme's usual one.
    """
    is_upgrade = (first.scheme, url.scheme, url.port) == ("http", "https", None)
    return bool((first.host, first.port) == (url.host, url.port) and (first.scheme == url.scheme or is_upgrade))
