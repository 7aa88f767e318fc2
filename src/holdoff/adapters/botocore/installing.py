"""Joining a policy to one client.

Its events carry the decisions. It has none for an interrupt, for closing, or for the time-out of a connection, so three
methods of this client's own endpoint are wrapped. No class is changed.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from botocore.client import BaseClient

from holdoff.adapters.botocore.call import CALL, ERROR, Call
from holdoff.adapters.http.exchange import Cost, Settings, accept
from holdoff.core.policy import PolicySource
from holdoff.drivers.arguments import Driver
from holdoff.drivers.raising import raise_as_it_was
from holdoff.drivers.run import Hook
from holdoff.gates.stop import Stop

_Client = TypeVar("_Client")
_DRIVER = Driver("a botocore client", blocks=True)


def install(
    client: _Client,
    policy: PolicySource,
    *,
    also_methods: str | Iterable[str] = (),
    also_statuses: int | Iterable[int] = (),
    cost: Cost | None = None,
    on_retry: Hook | None = None,
    on_give_up: Hook | None = None,
) -> _Client:
    """Have `policy` decide the retries of a client of botocore or boto3, in place of its own. Returns the client.

    botocore still builds, signs and sends each attempt, so all of a call's attempts have one idempotency token. The
    keywords are those of the other HTTP adapters: `cost` is given the unsigned request, and hooks get errors.

    Closing the client ends the waits of calls that are under way, which give up by rule `stopped`. Installing again
    replaces the policy.
    """
    _check(client)
    _Installed(client, accept(_DRIVER, policy, also_methods, also_statuses, cost, on_retry, on_give_up))
    return client


def _check(client: Any) -> None:
    if not isinstance(client, BaseClient):
        is_resource = isinstance(getattr(getattr(client, "meta", None), "client", None), BaseClient)
        cure = "give its meta.client" if is_resource else 'give one such as boto3.client("s3")'
        raise TypeError(f"client: {type(client).__name__} is not a client of botocore or boto3; {cure}")
    if inspect.iscoroutinefunction(client.close):
        raise TypeError("client: a client of aiobotocore is async, and the policy's waits would block its event loop")


class _Installed:
    """What the calls of one client share."""

    def __init__(self, client: Any, settings: Settings) -> None:
        self._settings, self._exceptions, self._closed = settings, client.exceptions, Stop()
        events, service = client.meta.events, client.meta.service_model.service_id.hyphenize()
        events.unregister(f"needs-retry.{service}", unique_id=f"retry-config-{service}")
        events.unregister(f"request-created.{service}", unique_id=f"seed-max-attempts-{service}")
        events.register_first("request-created.*.*", _before_signing, unique_id="holdoff-rewind")
        events.register_last("needs-retry", _needs_retry, unique_id="holdoff-retry")
        events.register_last("after-call", _raise_error, unique_id="holdoff-raise")
        _wrap(client._endpoint, "make_request", self._make_request)
        _wrap(client._endpoint, "close", self._close)
        _wrap(client._endpoint.http_session, "_get_request_timeout", _timeout_of)

    def _make_request(self, send: Callable[..., Any], operation: Any, request: dict[str, Any]) -> Any:
        with Call(self._settings, self._closed, self._exceptions, operation, request) as call:
            return call.make(lambda: send(operation, request))

    def _close(self, close: Callable[[], None]) -> None:
        closed, self._closed = self._closed, Stop()  # as without a policy, the client can be used again
        closed.set()
        close()


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Have `around(method, ...)` answer for one object's method. It makes no cycle, which would keep sockets open."""
    alive = weakref.ref(owner)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        owner = alive()
        return around(getattr(type(owner), name).__get__(owner), *args, **kwargs)

    setattr(owner, name, wrapper)


def _before_signing(request: Any, **_: Any) -> None:
    if call := request.context.get(CALL):
        call.rewind()  # botocore has gone back to the file's start, which may not be the body's


def _needs_retry(request_dict: dict[str, Any], response: Any, caught_exception: Any, **_: Any) -> int | None:
    call = request_dict["context"].get(CALL)
    return 0 if call and call.needs_retry(response, caught_exception) else None  # no more seconds to wait


def _raise_error(context: dict[str, Any], **_: Any) -> None:
    """The client would now build the same error, but without the give-up that `why` reads."""
    if ERROR in context:
        raise_as_it_was(context.pop(ERROR))


def _timeout_of(usual: Callable[[Any], Any], request: Any) -> Any:
    timeout = usual(request)
    if timeout is not None and (call := request.context.get(CALL)):
        return type(timeout)(connect=call.connect_timeout, read=timeout.read_timeout)
    return timeout
