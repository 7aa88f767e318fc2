"""One pod for each attempt.

Three things keep the counts exact, whichever replica dies or stalls:

- A fixed name, so creating the pod twice makes one pod.
- A finalizer, so the pod can be read until its end has been counted.
- A scheduling gate, lifted only if the record, read after the pod was made, still names this attempt. Whoever
  moves the record on after that read will find the pod, and discard it before launching the next.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from holdoff.adapters.kubernetes.api import STRATEGIC_PATCH, ApiError, Json
from holdoff.adapters.kubernetes.keys import KEY_ANNOTATION, owner_of
from holdoff.adapters.kubernetes.store import ResourceStore, api_of, stored_in
from holdoff.core import values
from holdoff.drivers.reconciler.ports import Observation
from holdoff.readers.pod import read_pod

OWNER_LABEL, ATTEMPT_LABEL = "holdoff/owner", "holdoff/attempt"
FINALIZER = "holdoff/count"
GATE = {"name": "holdoff/fence"}

Template = Callable[[Json, int], Mapping[str, Any]]


class PodLauncher:
    """Runs each attempt of a `ResourceStore`'s object as a pod in the object's namespace.

    `template(object, attempt)` gives the pod's `spec` and `metadata`; by default they are the object's
    `spec.template`. `keep_last` leaves the last pod that ended, for its logs. `patience` is as in `read_pod`.
    """

    def __init__(
        self,
        store: ResourceStore,
        template: Template | None = None,
        *,
        keep_last: bool = False,
        patience: values.Duration = 180,
    ) -> None:
        if not isinstance(store, ResourceStore):
            raise TypeError(f"store: expected a ResourceStore, not {type(store).__name__}")
        self._store, self._api = store, api_of(store)
        self._template, self._keep_last = template or _spec_template, keep_last
        self._patience: float = values.named("patience", values.duration)(patience)

    async def launch(self, key: str, attempt: int) -> None:
        if (owner := await self._owner_if_current(key, attempt)) is None:
            return
        pod = await self._create(key, attempt, owner)
        if not _is_gated(pod):
            return
        if await self._owner_if_current(key, attempt):
            await self._patch(key, pod, spec={"schedulingGates": [{**GATE, "$patch": "delete"}]})
        else:
            await self.discard(key, through=attempt)

    async def observe(self, key: str, attempt: int) -> Observation | None:
        if (pod := await self._get(key, attempt)) is None:
            return None
        if failure := read_pod(pod, patience=self._patience):
            return Observation("failed", failure)
        if _is_gated(pod):
            return None  # a late replica's copy of a pod that has vanished: the launched one had no gate
        return Observation({"Running": "running", "Succeeded": "succeeded"}.get(_phase(pod), "pending"))

    async def discard(self, key: str, *, through: int | None) -> bool:
        found = await self._api.request("GET", _pods(key), labelSelector=f"{OWNER_LABEL}={owner_of(key).uid}")
        pods = [pod for pod in found["items"] if _belongs_to(key, pod) and (through is None or _number(pod) <= through)]
        ended = [pod for pod in pods if _phase(pod) in ("Succeeded", "Failed") and not _is_deleted(pod)]
        kept = max(ended, key=_number, default=None) if self._keep_last and through is not None else None
        gone = True
        for pod in pods:
            if FINALIZER in pod["metadata"].get("finalizers", ()):
                await self._patch(key, pod, metadata={"$deleteFromPrimitiveList/finalizers": [FINALIZER]})
            if pod is not kept:
                # Again if it is marked but has no grace period to wait out. The server marks a pod and then removes
                # it, and stops in between if the client dies.
                if not pod["metadata"].get("deletionGracePeriodSeconds"):
                    await self._change(key, pod, "DELETE", {"preconditions": {"uid": pod["metadata"]["uid"]}})
                gone &= not await self._exists(key, pod)
        return gone

    async def _owner_if_current(self, key: str, attempt: int) -> Json | None:
        owner = await self._store.read(key)
        return owner if owner and stored_in(owner).is_current(attempt) else None

    async def _create(self, key: str, attempt: int, owner: Json) -> Json:
        manifest = _manifest(key, attempt, owner, self._template(owner, attempt))
        try:
            return await self._api.request("POST", _pods(key), manifest)
        except ApiError:
            # Not only on a 409: quotas are checked first, so a pod can be refused for the room that it holds itself.
            if (pod := await self._get(key, attempt)) is None:
                raise
            return pod

    async def _get(self, key: str, attempt: int) -> Json | None:
        pod = await self._api.get(_pods(key), _pod_name(key, attempt))
        return pod if pod and _belongs_to(key, pod) else None

    async def _exists(self, key: str, pod: Json) -> bool:
        found = await self._api.get(_pods(key), pod["metadata"]["name"])
        return found is not None and found["metadata"]["uid"] == pod["metadata"]["uid"]

    async def _patch(self, key: str, pod: Json, **patch: Json) -> None:
        """Apply a strategic patch, which removes our entry from a list and leaves those of other controllers."""
        patch["metadata"] = {**patch.get("metadata", {}), "uid": pod["metadata"]["uid"]}
        await self._change(key, pod, "PATCH", patch, STRATEGIC_PATCH)

    async def _change(self, key: str, pod: Json, method: str, body: Json, form: str = "application/json") -> None:
        """Change a pod, unless it has gone. `body` names its UID, so the server will not apply it to a namesake."""
        try:
            await self._api.request(method, f"{_pods(key)}/{pod['metadata']['name']}", body, form)
        except ApiError:
            if await self._exists(key, pod):
                raise


def _spec_template(owner: Json, attempt: int) -> Mapping[str, Any]:
    return dict(owner.get("spec", {}).get("template", {}))


def _manifest(key: str, attempt: int, owner: Json, template: Mapping[str, Any]) -> Json:
    if not isinstance(template, Mapping) or not isinstance(template.get("spec"), Mapping):
        raise ValueError(f"the pod template must be a mapping with a spec, not {values.shown(template)}")
    metadata, spec = template.get("metadata") or {}, template["spec"]
    _refuse_restarts(spec)
    if spec.get("nodeName"):
        raise ValueError("the pod template may not set nodeName, which skips the scheduling gate; use a nodeSelector")
    _, name, uid = owner_of(key)
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": name, "uid": uid, "controller": True}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": _pod_name(key, attempt),
            "labels": {**(metadata.get("labels") or {}), OWNER_LABEL: uid, ATTEMPT_LABEL: str(attempt)},
            "annotations": {**(metadata.get("annotations") or {}), KEY_ANNOTATION: key},
            "finalizers": [*(metadata.get("finalizers") or ()), FINALIZER],
            "ownerReferences": [reference],
        },
        "spec": {**spec, "restartPolicy": "Never", "schedulingGates": [*(spec.get("schedulingGates") or ()), GATE]},
    }


def _refuse_restarts(spec: Mapping[str, Any]) -> None:
    why = "the policy cannot count a kubelet's restarts"
    if spec.get("restartPolicy", "Never") != "Never":
        raise ValueError(f"the pod template's restartPolicy must be Never: {why}")
    # Always makes an init container a sidecar, whose exits do not decide how the pod ends.
    for field, allowed in (("containers", ("Never",)), ("initContainers", ("Never", "Always"))):
        for container in spec.get(field) or ():
            if not isinstance(container, Mapping):
                continue  # the server says what is wrong with it
            which = f"container {values.shown(container.get('name'))} of the pod template"
            if container.get("restartPolicy") not in (None, *allowed):
                raise ValueError(f"in {which}, restartPolicy must be {' or '.join(allowed)}: {why}")
            if container.get("restartPolicyRules"):
                raise ValueError(f"{which} may not set restartPolicyRules: {why}")


def _pods(key: str) -> str:
    return f"/api/v1/namespaces/{owner_of(key).namespace}/pods"


def _pod_name(key: str, attempt: int) -> str:
    """The name of an attempt's pod, short enough to be a host name."""
    stem = owner_of(key).name[:40].replace(".", "-").rstrip("-")
    return f"{stem}-{hashlib.sha256(key.encode()).hexdigest()[:10]}-{attempt}"


def _belongs_to(key: str, pod: Json) -> bool:
    """Whether the pod is one of the key's attempts, and not a namesake or somebody's copy of one."""
    metadata = pod["metadata"]
    return bool(
        metadata.get("labels", {}).get(OWNER_LABEL) == owner_of(key).uid
        and metadata["name"].rpartition("-")[2].isdecimal()
        and metadata["name"] == _pod_name(key, _number(pod))
    )


def _number(pod: Json) -> int:
    return int(pod["metadata"]["name"].rpartition("-")[2])


def _phase(pod: Json) -> str:
    return str(pod["status"].get("phase"))


def _is_gated(pod: Json) -> bool:
    return GATE in pod["spec"].get("schedulingGates", ())


def _is_deleted(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]
