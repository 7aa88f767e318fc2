"""Frees pods of our finalizer when no operator is left to do it."""

from collections.abc import AsyncIterator

from holdoff.adapters.kubernetes.api import Api, ApiClient, Configuration, Json, collection, is_deleted
from holdoff.adapters.kubernetes.keys import checked_name
from holdoff.adapters.kubernetes.pods import Pods, is_held, owner_reference


async def free_pods(
    cluster: Configuration, namespace: str | None, *, every: bool = False, dry_run: bool = False
) -> AsyncIterator[tuple[str, str]]:
    """Free the stranded pods of a namespace, or for None of all. Yields each one's `NAMESPACE/NAME`, and why.

    A pod whose owner lives is freed only with `every`, since its end may not have been counted.
    """
    async with ApiClient(cluster) as client:
        api = Api(client)
        pods, types = Pods(api), dict[str, list[Json]]()
        # Not by label: somebody's copy of a pod may have kept the finalizer and lost the label.
        found, _ = await api.listing(collection("v1", "pods", namespace and checked_name(namespace)))
        for pod in filter(is_held, found):
            if why := "all were asked for" if every else await _why_stranded(api, pod, types):
                if not dry_run:
                    await pods.free(pod)
                yield f"{pod['metadata']['namespace']}/{pod['metadata']['name']}", why


async def _why_stranded(api: Api, pod: Json, types: dict[str, list[Json]]) -> str | None:
    namespace = pod["metadata"]["namespace"]
    if (reference := owner_reference(pod)) is None:
        return "it has no owner"
    if (group := reference["apiVersion"].partition("/")[0]) not in types:
        types[group] = await api.served(group)
    if (served := next((each for each in types[group] if each["kind"] == reference["kind"]), None)) is None:
        return f"the kind {reference['kind']} is no longer defined"
    owner = await api.get(collection(served["groupVersion"], served["name"], namespace), reference["name"])
    if owner is None or owner["metadata"]["uid"] != reference["uid"] or is_deleted(owner):
        return "its owner is deleted"
    # A namespace deletes its pods first, and their owners only once they have gone.
    if is_deleted(pod) and is_deleted(await api.request("GET", f"/api/v1/namespaces/{namespace}")):
        return "its namespace is being deleted"
    return None
