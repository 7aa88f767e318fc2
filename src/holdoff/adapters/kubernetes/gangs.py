"""Makes the pods of a gang, all or none, whichever replica dies or stalls.

The first pod stands for the gang, and the others name its UID. While it is gated, the gang can be withdrawn by
deleting it. Lifting its gate commits the gang. Both need the pod to be unchanged, so only one of them happens.
"""

from holdoff.adapters.kubernetes.api import ApiError, Json, is_deleted
from holdoff.adapters.kubernetes.pods import GANG_ANNOTATION, Pods, follows, is_gated, size_of, uid_of


async def assemble(pods: Pods, key: str, manifests: list[Json]) -> list[Json] | None:
    """The attempt's pods, in order. None if what another launch left had to be cleared first."""
    first = await pods.create(key, manifests[0])
    if len(manifests) == size_of(first) == 1:
        return [first]
    if not is_gated(first):  # committed, so a member that is missing has vanished, and is not made again
        return [first, *(pod for pod in await pods.of(key) if follows(first, pod))]
    if is_deleted(first) or size_of(first) != len(manifests):
        await _withdraw(pods, key, first)
        return None
    members = [first]
    try:
        for manifest in manifests[1:]:
            manifest["metadata"]["annotations"][GANG_ANNOTATION] = uid_of(first)
            if not follows(first, pod := await pods.create(key, manifest)):
                # It was read before `first` proved to be still there, so it is of an earlier gang, not a later.
                if is_gated(pod) and await pods.again(first):
                    await pods.remove(pod)
                return None
            members.append(pod)
    except ApiError:
        await _withdraw(pods, key, first)  # or two gangs could each hold half of a quota, and neither ever start
        raise
    return members


async def release(pods: Pods, members: list[Json]) -> bool:
    """Lift the gates. False if the first pod of a gang has changed, and so may have been withdrawn."""
    first, is_gang = members[0], len(members) > 1
    if is_gated(first) and not await pods.lift_gate(first, if_unchanged=is_gang) and is_gang:
        return False
    for pod in filter(is_gated, members[1:]):
        await pods.lift_gate(pod)
    return True


async def _withdraw(pods: Pods, key: str, first: Json) -> None:
    while (now := await pods.again(first)) and not is_deleted(now):
        if not is_gated(now):
            return
        await pods.delete(now, if_unchanged=True)
    if now and is_gated(now):
        for pod in [*(pod for pod in await pods.of(key) if follows(first, pod)), now]:
            await pods.remove(pod)
