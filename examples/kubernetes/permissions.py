"""Asks the API server whether this account has the rights that the roles in deployment.yaml grant."""

import asyncio
import itertools
from pathlib import Path

import yaml
from kubernetes_asyncio import client

MANIFESTS = Path(__file__).with_name("deployment.yaml")


async def lacking(api, namespace, lease_namespace):
    """Each right that it lacks, in words. A `namespace` of None stands for all."""
    namespaces = {"ClusterRole": namespace, "Role": lease_namespace}
    needed = [
        {**right, "namespace": namespaces[manifest["kind"]]}
        for manifest in yaml.safe_load_all(MANIFESTS.read_text())
        if manifest["kind"] in namespaces
        for right in rights_in(manifest)
    ]
    answers = await asyncio.gather(*(is_allowed(api, right) for right in needed))
    return [in_words(**right) for right, allowed in zip(needed, answers, strict=True) if not allowed]


def rights_in(role):
    for rule in role["rules"]:
        parts = rule["verbs"], rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""])
        for verb, group, path, name in itertools.product(*parts):
            resource, _, subresource = path.partition("/")
            yield {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "name": name}


async def is_allowed(api, right):
    """Every account may ask this about itself."""
    question = {"spec": {"resourceAttributes": right}}
    answer = await client.AuthorizationV1Api(api).create_self_subject_access_review(question, _request_timeout=60)
    return answer.status.allowed


def in_words(verb, group, resource, subresource, name, namespace):
    what = resource + (group and f".{group}") + (subresource and f"/{subresource}") + (name and f" named {name}")
    return f"{verb} {what} in {namespace or 'all namespaces'}"
