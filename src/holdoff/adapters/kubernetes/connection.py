"""A client for the command line, which finds its cluster as kubectl does."""

from holdoff import extras
from holdoff.adapters.kubernetes.api import ApiClient

with extras.required("kubernetes"):
    from kubernetes_asyncio import config


async def connect(kubeconfig: str | None, context: str | None) -> ApiClient:
    try:
        return await config.new_client_from_config(kubeconfig, context, persist_config=False)
    except config.ConfigException as error:
        raise ValueError(f"cannot use the kubeconfig: {error}") from None
