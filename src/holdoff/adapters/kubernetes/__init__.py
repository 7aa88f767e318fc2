"""A `Reconciler`'s store and launcher on Kubernetes: the record is in a custom resource, and each attempt is a pod."""

from holdoff.adapters.kubernetes.keys import key_of
from holdoff.adapters.kubernetes.launcher import PodLauncher
from holdoff.adapters.kubernetes.store import ResourceStore

__all__ = ["PodLauncher", "ResourceStore", "key_of"]
