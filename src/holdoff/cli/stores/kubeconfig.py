"""Finding the cluster, and the namespace, as kubectl does."""

import os
from pathlib import Path
from typing import Any

from holdoff import extras
from holdoff.core import values

with extras.required("kubernetes"):
    from kubernetes_asyncio import config
    from kubernetes_asyncio.client import Configuration

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


async def find_cluster(
    kubeconfig: str | None, context: str | None, need: str = "the store looks like a Kubernetes resource type"
) -> tuple[Configuration, str]:
    found, named = Configuration(), kubeconfig or os.environ.get("KUBECONFIG")
    paths = named or os.path.expanduser("~/.kube/config")
    if not any(map(os.path.isfile, paths.split(os.pathsep))):
        if named or context or "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise ValueError(f"{need}, but there is no kubeconfig at {paths}")
        config.load_incluster_config(client_configuration=found)
        return found, _OWN_NAMESPACE.read_text().strip()
    try:
        loader = await config.load_kube_config(paths, context, found, persist_config=False)
    except config.ConfigException as error:
        problem = str(error)
    except Exception as error:  # a parser's message quotes the file, which holds credentials
        problem = f"it cannot be read ({type(error).__name__})"
    else:
        chosen: Any = loader.current_context
        return found, chosen["context"].get("namespace") or "default"
    where = f"context {values.shown(context)} of " if context else ""
    raise ValueError(f"{where}the kubeconfig {paths}: {problem}")
