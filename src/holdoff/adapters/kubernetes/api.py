"""Requests through the user's client, in plain JSON: its models are slow to build, and drop fields they don't know."""

import json
from typing import Any

import attrs

from holdoff import extras
from holdoff.core.failure import Failure, FailureError
from holdoff.readers.http import read_response

with extras.required("kubernetes"):
    from kubernetes_asyncio.client import ApiClient as ApiClient

Json = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_TIMEOUT_SECONDS = 60  # the server's own limit. The client has none, and would wait for ever on a dead connection.


class ApiError(FailureError):
    """A refusal by the API server, which a policy sees as `http:STATUS`."""

    def __init__(self, failure: Failure, about: str | None = None) -> None:
        super().__init__(failure)
        self.about = about  # the name of the object that the server blames

    def is_absence_of(self, name: str) -> bool:
        """Whether the object does not exist. A 404 may also mean a missing resource type, or an empty proxy."""
        return self.failure.code == "http:404" and self.about == name


class Api:
    def __init__(self, client: ApiClient) -> None:
        if not isinstance(client, ApiClient):
            given = f"{type(client).__module__}.{type(client).__name__}"
            raise TypeError(f"client: expected a kubernetes_asyncio.client.ApiClient, not {given}")
        self._client: Any = client

    async def request(
        self, method: str, path: str, body: Json | None = None, content_type: str = "application/json", **query: str
    ) -> Json:
        response = await self._client.call_api(
            path,
            method,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
            _preload_content=False,
            _request_timeout=_TIMEOUT_SECONDS,
        )
        content = await response.read()
        if (failure := read_response(response)) is None:
            return dict(json.loads(content))
        try:
            status = json.loads(content)
            failure, about = attrs.evolve(failure, message=status["message"]), status.get("details", {}).get("name")
        except (ValueError, LookupError, TypeError, AttributeError):
            failure, about = attrs.evolve(failure, where=path), None  # not a Status, so it names nothing
        raise ApiError(failure, about)

    async def get(self, collection: str, name: str) -> Json | None:
        """Read an object, past any cache. None only if the server says that this object does not exist."""
        try:
            return await self.request("GET", f"{collection}/{name}")
        except ApiError as error:
            if error.is_absence_of(name):
                return None
            raise
