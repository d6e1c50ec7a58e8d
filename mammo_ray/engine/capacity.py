"""What a cluster holds or can grow to, and whether its nodes see the same files."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import ray

from mammo_ray.engine.autoscaler import autoscaler_config, possible_workers
from mammo_ray.engine.ray_internals import system_memory
from mammo_ray.errors import UserError
from mammo_ray.storage import PROBE, Location

_NODE_LABEL = "ray.io/node-id"
_PROBE_SECONDS = 120


@dataclass(frozen=True)
class Machine:
    cpus: int
    gpus: int


@dataclass(frozen=True)
class Capacity:
    machines: tuple[Machine, ...]
    """Every node that is there or that the autoscaler may add."""
    autoscaling: bool
    embedded: bool
    object_store_bytes: int
    """Of the driver's node."""
    memory_bytes: int | None = None
    """All that the machine or container has, where Ray is embedded."""

    @property
    def cpus(self) -> int:
        return sum(machine.cpus for machine in self.machines)

    @property
    def gpus(self) -> int:
        return sum(machine.gpus for machine in self.machines)


def measure_capacity(embedded: bool) -> Capacity:
    # An autoscaling cluster may have no workers yet, so its definition counts, not its present size.
    config = None if embedded else autoscaler_config(ray.get_runtime_context().gcs_address)
    workers = possible_workers(config) if config else []
    present = {node["NodeID"]: node["Resources"] for node in _live_nodes()}
    here = present[ray.get_runtime_context().get_node_id()]
    resources = [here, *workers] if workers else present.values()
    return Capacity(
        machines=tuple(Machine(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources),
        autoscaling=bool(workers),
        embedded=embedded,
        object_store_bytes=int(here["object_store_memory"]),
        memory_bytes=system_memory() if embedded else None,
    )


def require_shared(locations: Sequence[Location], capacity: Capacity) -> None:
    """Refuse a local path that some node does not see as the driver does."""
    local = [location for location in locations if location.is_local]
    if not local or len(capacity.machines) == 1:
        return
    nodes = _live_nodes()
    remedy = "Use an s3:// URI, or a filesystem that every node mounts at the same path."
    if len(nodes) == 1:
        raise UserError(f"{local[0]} is a local path, and this cluster has no worker yet to see it. {remedy}")
    for location in local:
        while not location.is_dir():
            location = location.parent
        marker = location / f"{PROBE}{uuid.uuid4().hex}"
        # A folder that cannot be written to is compared by its listing alone.
        try:
            marker.write_bytes(b"")
        except OSError:
            marker = next(iter(location.children()), location)
            seen = _seen_by(nodes, marker)
        else:
            try:
                seen = _seen_by(nodes, marker)
            finally:
                marker.remove()
        if not all(seen):
            blind = nodes[seen.index(False)]["NodeManagerAddress"]
            raise UserError(f"{location} is a local path that the node {blind} does not share. {remedy}")


def _seen_by(nodes: list[dict], file: Location) -> list[bool]:
    probe = ray.remote(num_cpus=0)(lambda: file.exists())
    asked = [probe.options(label_selector={_NODE_LABEL: node["NodeID"]}).remote() for node in nodes]
    return ray.get(asked, timeout=_PROBE_SECONDS)


def on_this_node() -> dict[str, str]:
    """A label selector. A job's driver runs on the head, which is neither pre-empted nor scaled down."""
    return {_NODE_LABEL: ray.get_runtime_context().get_node_id()}


def _live_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]
