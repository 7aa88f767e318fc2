"""From a user's template to the pods of one attempt."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from holdoff.adapters.kubernetes.api import Json
from holdoff.adapters.kubernetes.keys import KEY_ANNOTATION, owner_of
from holdoff.adapters.kubernetes.pods import (
    ATTEMPT_LABEL,
    FINALIZER,
    GANG_ANNOTATION,
    GATE,
    MEMBER_LABEL,
    OWNER_LABEL,
    SIZE_ANNOTATION,
    STOPPED_ANNOTATION,
    pod_name,
)
from holdoff.adapters.kubernetes.status import stored_in
from holdoff.core import values
from holdoff.core.state import State

Templates = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Template = Callable[[Json, int], Templates]

_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


def spec_template(owner: Json, attempt: int) -> Templates:
    spec = owner.get("spec", {})
    found: Templates = spec.get("template", spec.get("templates", {}))
    return found


def manifests(key: str, attempt: int, owner: Json, templates: Templates) -> list[Json]:
    """An attempt's pod manifests: one, or one for each member of a gang."""
    gang = templates if isinstance(templates, list | tuple) else [templates]
    if not gang:
        raise ValueError("a gang needs at least one pod template")
    made = [_manifest(key, attempt, member, owner, template) for member, template in enumerate(gang)]
    if nodes := _failed_nodes(stored_in(owner).state):
        for manifest in made:
            manifest["spec"]["affinity"] = _avoiding(nodes, manifest["spec"].get("affinity") or {})
    if gang is not templates:
        return made
    for member, manifest in enumerate(made):
        manifest["metadata"]["labels"][MEMBER_LABEL] = str(member)
    made[0]["metadata"]["annotations"][SIZE_ANNOTATION] = str(len(made))
    return made


def _manifest(key: str, attempt: int, member: int, owner: Json, template: object) -> Json:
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
            "name": pod_name(key, attempt, member),
            "labels": {**_theirs(metadata.get("labels")), OWNER_LABEL: uid, ATTEMPT_LABEL: str(attempt)},
            "annotations": {**_theirs(metadata.get("annotations")), KEY_ANNOTATION: key},
            "finalizers": [*(metadata.get("finalizers") or ()), FINALIZER],
            "ownerReferences": [reference],
        },
        "spec": {**spec, "restartPolicy": "Never", "schedulingGates": [*(spec.get("schedulingGates") or ()), GATE]},
    }


def _failed_nodes(state: State) -> list[str]:
    """The nodes on which the key has failed, the latest first."""
    entries = state.history.entries if state.history else ()
    failures = [state.decision.failure, *(entry.failure for entry in reversed(entries))]
    return list(dict.fromkeys(each.place for each in failures if each and _NODE_NAME.fullmatch(each.place)))


def _avoiding(nodes: list[str], affinity: Mapping[str, Any]) -> Json:
    """The affinity, with a preference for any other node. If there is none, for any but the latest."""

    def term(weight: int, names: list[str]) -> Json:
        # By field, since a node's hostname label may differ from its name. A field is tested against one value only.
        tests = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in names]
        return {"weight": weight, "preference": {"matchFields": tests}}

    ours = [term(100, nodes), term(1, nodes[:1])] if len(nodes) > 1 else [term(100, nodes)]
    theirs, field = affinity.get("nodeAffinity") or {}, "preferredDuringSchedulingIgnoredDuringExecution"
    return {**affinity, "nodeAffinity": {**theirs, field: [*(theirs.get(field) or ()), *ours]}}


def _theirs(marks: Mapping[str, str] | None) -> Json:
    """A template's labels or annotations, without the place in a gang that a copy of one of our pods would have."""
    ours = MEMBER_LABEL, SIZE_ANNOTATION, GANG_ANNOTATION, STOPPED_ANNOTATION
    return {name: value for name, value in {**(marks or {})}.items() if name not in ours}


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
