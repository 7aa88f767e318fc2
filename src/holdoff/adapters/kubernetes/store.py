"""Records in the status of custom resources."""

import math
import re
from datetime import UTC, datetime

from holdoff.adapters.kubernetes.api import MERGE_PATCH, Api, ApiClient, ApiError, Json
from holdoff.adapters.kubernetes.keys import owner_of
from holdoff.core import values
from holdoff.core.decision import DONE, GIVE_UP
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler.ports import Stored

_LAST_PRINTABLE_TIME = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class ResourceStore:
    """Keeps each key's record in `status.holdoff` of a namespaced custom resource, and touches nothing else.

    `api_version` is like `example.com/v1`, and `plural` like `tasks`.
    """

    def __init__(self, client: ApiClient, api_version: str, plural: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]*/[a-z0-9-]+", api_version):
            raise ValueError(f"api_version: {values.shown(api_version)} is not like 'example.com/v1'")
        if not re.fullmatch(r"[a-z0-9-]+", plural):
            raise ValueError(f"plural: {values.shown(plural)} is not a lower-case plural like 'tasks'")
        self._api, self._api_version, self._plural = Api(client), api_version, plural

    async def read(self, key: str) -> Json | None:
        """The key's whole object, fresh from the server. None if it is deleted, or is being deleted."""
        owner = owner_of(key)
        body = await self._api.get(self._collection(owner.namespace), owner.name)
        if body is None or body["metadata"]["uid"] != owner.uid or "deletionTimestamp" in body["metadata"]:
            return None
        return body

    async def load(self, key: str) -> Stored | None:
        if (body := await self.read(key)) is None:
            return None
        stored = stored_in(body)
        if stored.data is None:
            # Reads are pruned too, so this may be old work that only looks new. Find out before it is launched.
            await self._write(key, State().to_json(), None, dryRun="All")
            if _section(body):
                raise StateError(f"key {key!r}: status.holdoff has lost its record")
        return stored

    async def save(self, key: str, data: str, *, version: str) -> bool:
        # The server would take an empty version to mean "whatever it is now".
        return bool(version) and await self._write(key, data, version)

    async def _write(self, key: str, data: str, version: str | None, **query: str) -> bool:
        owner = owner_of(key)
        # Versions are not reused, so one that matches also proves that this is the same incarnation.
        metadata = {"resourceVersion": version} if version else {}
        patch = {"metadata": metadata, "status": {"holdoff": {"record": data, **_summary(data)}}}
        path = f"{self._collection(owner.namespace)}/{owner.name}/status"
        try:
            written = await self._api.request("PATCH", path, patch, MERGE_PATCH, **query)
        except ApiError as error:
            if error.failure.code == "http:409":
                return False
            if not error.is_absence_of(owner.name):
                raise
            if await self.read(key) is None:
                return False
            raise self._crd_error("has no status subresource. Add `subresources: {status: {}}`") from None
        if stored_in(written).data != data:
            raise self._crd_error("prunes status.holdoff.record, so no count would be kept. Declare it as a string")
        return True

    def _collection(self, namespace: str) -> str:
        return f"/apis/{self._api_version}/namespaces/{namespace}/{self._plural}"

    def _crd_error(self, fault: str) -> RuntimeError:
        # Not a StateError: the record is sound, and work should go on once the definition is mended.
        return RuntimeError(f"the CustomResourceDefinition of {self._plural} in {self._api_version} {fault}")


def api_of(store: ResourceStore) -> Api:
    """The store's way to the API server, which its launcher shares."""
    return store._api


def stored_in(body: Json) -> Stored:
    return Stored(_section(body).get("record"), body["metadata"]["resourceVersion"])


def _section(body: Json) -> Json:
    return (body.get("status") or {}).get("holdoff") or {}


def _summary(data: str) -> Json:
    """The fields for `kubectl get`, never read back. All are always given, since a merge patch keeps what it omits."""
    try:
        state = State.from_json(data)
    except StateError:
        return dict.fromkeys(_summary(State().to_json()))  # to a store, a record is any text
    decision, phase = state.decision, _phase(state)
    return {
        "phase": phase,
        "attempts": state.started,
        "nextRetry": _rfc3339(decision.retry_at) if phase == "Waiting" and decision.retry_at is not None else None,
        "gaveUp": decision.rule,
        "lastFailure": decision.failure.code if decision.failure else None,
        "message": str(decision) if decision.final or phase == "Waiting" else None,
    }


def _phase(state: State) -> str:
    if state.decision.action is DONE:
        return "Succeeded"
    if state.decision.action is GIVE_UP:
        return "GaveUp"
    if state.started < state.attempt:
        return "Waiting"
    return "Running" if state.progress else "Launched"


def _rfc3339(seconds: float) -> str:
    return datetime.fromtimestamp(math.ceil(min(seconds, _LAST_PRINTABLE_TIME)), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
