"""The objects of one namespaced custom resource type."""

import re

from holdoff.adapters.kubernetes.api import MERGE_PATCH, Api, ApiError, Json, collection
from holdoff.adapters.kubernetes.cache import Cache
from holdoff.core import values


class Resources:
    def __init__(self, api: Api, api_version: str, plural: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*/[a-z0-9-]+", api_version):
            raise ValueError(f"api_version: {values.shown(api_version)} is not like 'example.com/v1'")
        if not re.fullmatch(r"[a-z0-9-]+", plural):
            raise ValueError(f"plural: {values.shown(plural)} is not a lower-case plural like 'tasks'")
        self.api, self.api_version, self.plural = api, api_version, plural
        self.cache = Cache(api, lambda body: (body["metadata"]["namespace"], body["metadata"]["name"]))

    def path(self, namespace: str | None) -> str:
        return collection(self.api_version, self.plural, namespace)

    def cached(self, namespace: str, name: str) -> Json | None:
        found = self.cache.find((namespace, name)) or []
        return found[0] if len(found) == 1 else None  # of two namesakes, the server knows which is left

    async def get(self, namespace: str, name: str) -> Json | None:
        """Read an object from the server, and bring the cache up to date."""
        known = self.cached(namespace, name)
        if (body := await self.api.get(self.path(namespace), name)) is not None:
            self.cache.put(body)
        elif known is not None:
            self.cache.drop(known)
        return body

    async def patch_status(self, namespace: str, name: str, patch: Json, **query: str) -> Json:
        written = await self.api.request("PATCH", f"{self.path(namespace)}/{name}/status", patch, MERGE_PATCH, **query)
        if not query:  # a dry run changes nothing
            self.cache.put(written)
        return written

    async def is_undefined(self, error: ApiError) -> bool:
        """Whether the error came because the cluster has no such type, in any version."""
        if error.failure.code != "http:404":
            return False
        return all(each["name"] != self.plural for each in await self.api.served(self.api_version.partition("/")[0]))
