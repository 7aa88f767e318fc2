"""The transports of a client: its own, and one for each proxy and mount. httpx has no public way to them."""

from collections.abc import Callable
from typing import Any


class Routes:
    """Sends a request as the client would, so a plain client's routes follow the proxy variables."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def handle_request(self, request: Any) -> Any:
        return self._client._transport_for_url(request.url).handle_request(request)

    def handle_async_request(self, request: Any) -> Any:
        return self._client._transport_for_url(request.url).handle_async_request(request)

    def transports(self) -> list[Any]:
        return [self._client._transport, *filter(None, self._client._mounts.values())]

    def wrap_each(self, wrap: Callable[[Any], Any]) -> None:
        client = self._client  # a mount of None stands for its own transport
        mounts = {pattern: transport and wrap(transport) for pattern, transport in client._mounts.items()}
        client._transport, client._mounts = wrap(client._transport), mounts
