"""From a key to its object, and what the pods tell when the object cannot."""

from holdoff.adapters.kubernetes.api import ApiError, Json, is_deleted
from holdoff.adapters.kubernetes.keys import owner_of
from holdoff.adapters.kubernetes.observations import members_of
from holdoff.adapters.kubernetes.pauses import Pauses
from holdoff.adapters.kubernetes.pods import Pods, attempt_of, is_gated, is_held, owner_reference, phase_of
from holdoff.adapters.kubernetes.resources import Resources
from holdoff.readers.pod import read_pod


class Owners:
    """What a store, its launcher and their operator share."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.pauses = Pauses(resources.api, resources.api_version, resources.plural)
        self.pods: Pods | None = None  # a store with another launcher may have no right to read them
        self._has_existed = False  # the type, which is therefore not misspelt

    def use_pods(self) -> Pods:
        self.pods = self.pods or Pods(self.resources.api)
        return self.pods

    def cached(self, key: str) -> Json | None:
        """The key's object from the watch, or None if the server must be asked."""
        namespace, name, uid = owner_of(key)
        body = self.resources.cached(namespace, name)
        self._has_existed |= body is not None
        return body if body and body["metadata"]["uid"] == uid and not is_deleted(body) else None

    async def read(self, key: str) -> Json | None:
        """The key's object, fresh from the server. None if it is deleted, or is being deleted."""
        body = await self._get(key)
        return None if body is None or is_deleted(body) else body

    async def is_orphaning(self, key: str) -> bool:
        body = await self._get(key)
        return body is not None and is_deleted(body) and "orphan" in body["metadata"].get("finalizers", ())

    async def attempts_past(self, key: str) -> int:
        """For an object with no record: the last attempt that its pods show to be over and counted.

        A pod that still has our finalizer is to be counted yet, and one that has succeeded is not run again.
        """
        if self.pods is None:
            return 0
        cached = self.pods.cached(key)
        if cached == [] or not (pods := await self.pods.of(key)):
            return 0
        members = members_of(pods, last := max(map(attempt_of, pods))) or []
        has_succeeded = members and all(phase_of(pod) == "Succeeded" and not read_pod(pod) for pod in members)
        is_uncounted = all(is_held(pod) or is_gated(pod) for pod in pods if attempt_of(pod) == last)
        return last - 1 if has_succeeded or is_uncounted else last

    async def _get(self, key: str) -> Json | None:
        namespace, name, uid = owner_of(key)
        try:
            body = await self.resources.get(namespace, name)
        except ApiError as error:
            if not (await self.resources.is_undefined(error) and (self._has_existed or await self._had_a_type(key))):
                raise
            body = None
        self._has_existed = True
        return body if body and body["metadata"]["uid"] == uid else None

    async def _had_a_type(self, key: str) -> bool:
        """Whether the key's pods name a kind that is no longer defined. With a misspelt plural, it still is."""
        for reference in filter(None, map(owner_reference, await self.pods.of(key) if self.pods else ())):
            served = await self.resources.api.served(reference["apiVersion"].partition("/")[0])
            return all(each["kind"] != reference["kind"] for each in served)
        return False
