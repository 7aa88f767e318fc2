"""The pause of a resource type in a namespace. It is a Lease there, so it needs no rights beyond the namespace."""

import math
from datetime import datetime

from holdoff import telemetry
from holdoff.adapters.kubernetes.api import MERGE_PATCH, Api, ApiError, Json, collection, timestamp
from holdoff.adapters.kubernetes.cache import Cache

_UNTIL = "holdoff/paused-until"


class Pauses:
    def __init__(self, api: Api, api_version: str, plural: str) -> None:
        self._api, self._name = api, f"holdoff-pause.{plural}.{api_version.partition('/')[0]}"
        self._only_ours = {"fieldSelector": f"metadata.name={self._name}"}
        self.cache = Cache(api, lambda lease: (lease["metadata"]["namespace"], self._name), **self._only_ours)
        self._has_warned = False

    def path(self, namespace: str | None) -> str:
        return collection("coordination.k8s.io/v1", "leases", namespace)

    async def until(self, namespace: str, *, may_ask: bool) -> float | None:
        """When the namespace's pause ends, or None if it has none. With no watch, only `may_ask` finds one."""
        if (cached := self.cache.find((namespace, self._name))) is not None or not may_ask:
            return _end_of(cached[-1]) if cached else None
        try:
            lease = await self._api.get(self.path(namespace), self._name)
        except ApiError as error:
            if error.failure.code != "http:403":
                raise
            if not self._has_warned:  # a role that is too narrow for pauses must not stop all work
                telemetry.logger.warning("`holdoff pause` has no effect without the right to get %s", self._name)
            self._has_warned = True
            return None
        return None if lease is None else _end_of(lease)

    async def listed(self, namespace: str | None) -> dict[str, float]:
        """When each pause ends, by namespace. None stands for all namespaces."""
        leases, _ = await self._api.listing(self.path(namespace), **self._only_ours)
        return {lease["metadata"]["namespace"]: _end_of(lease) for lease in leases}

    async def begin(self, namespace: str, until: float) -> None:
        end = None if until == math.inf else timestamp(math.ceil(until))
        metadata = {"name": self._name, "annotations": {_UNTIL: end}}
        try:
            await self._api.request("POST", self.path(namespace), {"metadata": metadata})
        except ApiError as error:
            if error.failure.code != "http:409":
                raise
            await self._api.request(
                "PATCH", f"{self.path(namespace)}/{self._name}", {"metadata": metadata}, MERGE_PATCH
            )

    async def end(self, namespace: str) -> None:
        try:
            await self._api.request("DELETE", f"{self.path(namespace)}/{self._name}")
        except ApiError as error:
            if not error.is_absence_of(self._name):
                raise


def _end_of(lease: Json) -> float:
    """With no time that can be read, it lasts until it is resumed."""
    try:
        return datetime.fromisoformat(lease["metadata"]["annotations"][_UNTIL]).timestamp()
    except (KeyError, ValueError):
        return math.inf
