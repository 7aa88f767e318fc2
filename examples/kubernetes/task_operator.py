"""A kopf operator that runs each Task as a pod, relaunches it under a policy, and stops it when its Run ends.

    KUBECONFIG=FILE kopf run --standalone --namespace NAMESPACE task_operator.py

kopf only watches, and wakes the reconciler. Any number of replicas may run at once: none needs to lead.
"""

import asyncio
import os
from pathlib import Path

import kopf
from kubernetes_asyncio import client, config

import holdoff
from holdoff.adapters.kubernetes import PodLauncher, ResourceStore, key_of

GROUP, VERSION = "holdoff.example.com", "v1"
POLICY = holdoff.load(Path(__file__).with_name("retry.toml")).policy("task")

woken = asyncio.Queue()


async def woken_keys():
    while True:
        yield await woken.get()


def task_reconciler(api):
    tasks = ResourceStore(api, f"{GROUP}/{VERSION}", "tasks")

    async def wanted(key):
        """Asks the server: after a restart, a cache may not have heard that the run has ended."""
        if (task := await tasks.read(key)) is None:
            return False
        where = GROUP, VERSION, task["metadata"]["namespace"], "runs", task["spec"]["run"]
        try:
            run = await client.CustomObjectsApi(api).get_namespaced_custom_object(*where, _request_timeout=60)
        except client.ApiException as error:
            if error.status == 404:
                return False
            raise
        return not run["spec"]["ended"] and "deletionTimestamp" not in run["metadata"]

    pods = PodLauncher(tasks, keep_last=True)
    return holdoff.Reconciler(POLICY, store=tasks, launcher=pods, wanted=wanted, poll="30s")


# Pods are watched for their own sake too: one whose Task was deleted still has a finalizer to remove.
@kopf.on.event(GROUP, VERSION, "tasks")
@kopf.on.event("", "v1", "pods", labels={"holdoff/owner": kopf.PRESENT})
async def wake(body, **_):
    woken.put_nowait(key_of(body))


@kopf.index(GROUP, VERSION, "tasks")
async def tasks_by_run(namespace, spec, body, **_):
    return {(namespace, spec["run"]): key_of(body)}


@kopf.on.event(GROUP, VERSION, "runs")
async def wake_tasks(namespace, name, tasks_by_run, **_):
    for key in tasks_by_run.get((namespace, name), ()):
        woken.put_nowait(key)


async def cluster():
    """The cluster in KUBECONFIG, or else the one that this runs in. Never whichever ~/.kube/config points at."""
    found = client.Configuration()
    if path := os.environ.get("KUBECONFIG"):
        await config.load_kube_config(path, client_configuration=found)
    else:
        config.load_incluster_config(client_configuration=found)
    return found


@kopf.on.login()
async def login(**_):
    found = await cluster()
    scheme, _, token = found.api_key.get("BearerToken", "").partition(" ")
    return kopf.ConnectionInfo(
        server=found.host,
        ca_path=found.ssl_ca_cert,
        insecure=not found.verify_ssl,
        certificate_path=found.cert_file,
        private_key_path=found.key_file,
        scheme=scheme or None,
        token=token or None,
    )


@kopf.on.startup(errors=kopf.ErrorsMode.PERMANENT)
async def start(settings, memo, **_):
    settings.scanning.disabled = True  # these two would need more rights
    settings.posting.enabled = False
    memo.api = client.ApiClient(await cluster())
    memo.reconciling = asyncio.create_task(task_reconciler(memo.api).run(woken_keys()))


@kopf.on.cleanup()
async def stop(memo, **_):
    memo.reconciling.cancel()
    await asyncio.wait([memo.reconciling])
    await memo.api.close()
