"""Connecting to a Ray cluster, or starting a local one that talks to nothing outside the machine."""

import os
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.node import Node

from ..notices import warn

RETRIES = 4
LOCAL_STORE_BYTES = 2**30
"""A local cluster keeps so much in memory, and spills the rest to disk."""

_local_clusters: set[str] = set()
"""The nodes of the clusters that were started here, which cannot grow."""


def connect() -> None:
    if ray.is_initialized():
        return
    if (address := os.environ.get("RAY_ADDRESS") or "local") != "local":
        ray.init(address)
        return
    # Ray's ports run any code that they are sent, so a local cluster listens on the loopback address.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Its API server queries the clouds' metadata addresses even with reports off, and has no switch.
    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *_, **__: None
    try:
        ray.init("local", include_dashboard=False, object_store_memory=LOCAL_STORE_BYTES)
    finally:
        Node.start_api_server = start_api_server
    _local_clusters.add(ray.get_runtime_context().get_node_id())


def require_resources(workers: int, resources: dict[str, Any]) -> dict[str, Any]:
    """Each worker's options, with one CPU by default. Only a cluster that may grow can lack them."""
    options = {"num_cpus": 1} | resources
    for name, key in (("num_cpus", "CPU"), ("num_gpus", "GPU")):
        if (needed := workers * options.get(name, 0)) > (found := ray.cluster_resources().get(key, 0)):
            lack = f"{workers} workers need {needed} {key}s, but the cluster has {found:g}."
            if ray.get_runtime_context().get_node_id() in _local_clusters:
                raise ValueError(lack)
            warn(f"{lack} Forecasts will wait until it has grown.")
    return options
