"""What a cluster's autoscaler may add. Ray does not tell a job, so this reads what the autoscaler reads."""

import os
from pathlib import Path
from typing import Any

import psutil
import yaml

from mammo_ray.engine.ray_internals import kuberay_autoscaler_config

_CONFIG_FLAG = "--autoscaling-config="
_MOST_NODES_OF_A_TYPE = 1000


def autoscaler_config(gcs_address: str) -> dict[str, Any] | None:
    """In the launcher's format. None on a cluster of fixed size, and for a driver that is not on the head."""
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        files = [each.removeprefix(_CONFIG_FLAG) for each in arguments if each.startswith(_CONFIG_FLAG)]
        if files and f"--gcs-address={gcs_address}" in arguments:
            return yaml.safe_load(Path(files[0]).expanduser().read_text())
    if {"KUBERNETES_SERVICE_HOST", "RAY_CLUSTER_NAME"} <= os.environ.keys():
        return _kuberay_config(os.environ["RAY_CLUSTER_NAME"])
    return None


def possible_workers(config: dict[str, Any]) -> list[dict[str, float]]:
    """The resources of each worker node that may run. The cluster's own limit goes to GPU nodes first."""
    limit = config.get("max_workers", _MOST_NODES_OF_A_TYPE)
    workers = [
        node_type.get("resources", {})
        for name, node_type in config["available_node_types"].items()
        for _ in range(min(node_type.get("max_workers", limit), _MOST_NODES_OF_A_TYPE))
        if name != config["head_node_type"]
    ]
    return sorted(workers, key=lambda resources: -resources.get("GPU", 0))[:limit]


def _kuberay_config(cluster: str) -> dict[str, Any] | None:
    try:
        return kuberay_autoscaler_config(cluster, _namespace())
    except OSError:
        # KubeRay lets the head read its RayCluster only where it autoscales.
        return None


def _namespace() -> str:
    return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text().strip()
