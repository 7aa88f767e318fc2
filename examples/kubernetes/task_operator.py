"""An operator that runs each Task as a pod or a gang, relaunches it under a policy, and stops it when its Run ends.

    KUBECONFIG=FILE kopf run --standalone --namespace NAMESPACE task_operator.py

kopf hosts it, beside any handlers of your own. Any number of replicas may run: one leads, and the others stand by.
HOLDOFF_CONFIG names its policy file, and METRICS_ADDRESS is the HOST:PORT at which it serves Prometheus.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import time
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import kopf
import permissions
from kubernetes_asyncio import client, config

import holdoff
from holdoff.adapters.kubernetes import Operator, PodLauncher, ResourceStore

GROUP, VERSION = "holdoff.example.com", "v1"
CONFIG = holdoff.load(os.environ.get("HOLDOFF_CONFIG") or Path(__file__).with_name("retry.toml"))
POLICY = CONFIG.live("task")
WAIT_FOR_RUN = 600  # seconds. A Task may be applied before its Run.


async def operate(api, namespace, lease_namespace):
    tasks = ResourceStore(api, f"{GROUP}/{VERSION}", "tasks", conditions=True, events=True)
    lease = f"{lease_namespace}/task-operator"
    operator = Operator(tasks, namespace=namespace, lease=lease, lease_duration=os.environ.get("LEASE_DURATION", "15s"))
    run_of = operator.follow(f"{GROUP}/{VERSION}", "runs", lambda task: task["spec"]["run"])

    async def policy_for(key):
        task = await tasks.read(key, cached=True)
        if task is None or "retries" not in task["spec"]:
            return POLICY.current
        return POLICY.current.replace(holdoff.TotalLimit(task["spec"]["retries"], name="user", only=["user"]))

    async def wanted(key):
        if (task := await tasks.read(key, cached=True)) is None:
            return False
        run, name = await run_of(task), task["spec"]["run"]
        if run is None:
            return holdoff.Unwanted(f"run {name} does not exist", for_now=is_new(task))
        if run["spec"]["ended"] or "deletionTimestamp" in run["metadata"]:
            return holdoff.Unwanted(f"run {name} has ended")
        return True

    pods = PodLauncher(tasks, keep_last=True)
    with CONFIG.watching():
        await operator.run(holdoff.Reconciler(policy_for, store=tasks, launcher=pods, wanted=wanted, poll="10s"))


def is_new(task):
    """Whether its Run may be yet to come. If it has ever been launched, the Run has been and gone."""
    age = time.time() - datetime.fromisoformat(task["metadata"]["creationTimestamp"]).timestamp()
    return age < WAIT_FOR_RUN and not task.get("status", {}).get("holdoff", {}).get("attempts")


def served_namespace():
    """The one that kopf was given, or None for all."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-n", "--namespace")
    namespace = parser.parse_known_args()[0].namespace
    if namespace is None and "LEASE_NAMESPACE" not in os.environ:
        raise ValueError("give --namespace, or with --all-namespaces set LEASE_NAMESPACE")
    return namespace


def serve_metrics(address):
    from opentelemetry import metrics
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import start_http_server

    parts = urlsplit(f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError(f"METRICS_ADDRESS: {address!r} is not like HOST:PORT")
    metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    start_http_server(parts.port, parts.hostname)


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
    settings.scanning.disabled = True  # it would need more rights
    settings.posting.enabled = False
    logging.getLogger("aiohttp.access").setLevel(logging.WARNING)  # or each probe is a line
    namespace = served_namespace()
    lease_namespace = os.environ.get("LEASE_NAMESPACE", namespace)
    # kopf answers probes only once this has returned, so a rollout that lacks a right leaves the old replicas at work.
    async with client.ApiClient(await cluster()) as api:
        if lacking := await permissions.lacking(api, namespace, lease_namespace):
            # kopf would bury any other error in a traceback.
            raise SystemExit(f"apply this release's roles, since the operator may not: {'; '.join(lacking)}")
    if address := os.environ.get("METRICS_ADDRESS"):
        serve_metrics(address)
    memo.api = client.ApiClient(await cluster())
    memo.operating = asyncio.create_task(operate(memo.api, namespace, lease_namespace))
    # If it fails, the process must not live on and look healthy.
    memo.operating.add_done_callback(lambda task: task.cancelled() or signal.raise_signal(signal.SIGTERM))


@kopf.on.cleanup(errors=kopf.ErrorsMode.PERMANENT)
async def stop(memo, **_):
    memo.operating.cancel()
    async with memo.api:
        with contextlib.suppress(asyncio.CancelledError):
            await memo.operating
