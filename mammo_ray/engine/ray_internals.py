"""Every private name of Ray's that the engine uses, each with the reason. Check them all before changing RELEASE."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from mammo_ray.errors import UserError
from mammo_ray.process import attributes, environment

RELEASE = "2.61"
if not ray.__version__.startswith(f"{RELEASE}."):
    raise UserError(
        f"mammo-ray needs Ray {RELEASE}, and this is {ray.__version__}. Install ray=={RELEASE}.*."
    )

# The only way to ask for the head node without a custom resource.
HEAD_RESOURCE = "node:__internal_head__"


@contextmanager
def configured(variables: dict[str, str]) -> Iterator[None]:
    """Ray reads some variables only when it is imported, which the user's program may have done already."""
    constants = ray._private.ray_constants

    def reload() -> None:
        ray._raylet.Config.initialize("")  # type: ignore[attr-defined]
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]

    imported = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "ENABLE_RAY_CLUSTER",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    }
    switches = {
        name: variables[each].lower() in ("1", "true") for each, name in imported.items() if each in variables
    }
    try:
        with environment(variables), attributes(constants, **switches):
            reload()
            yield
    finally:
        reload()


def start_in(scratch: Path, watched: bool, **options: Any) -> Any:
    """`ray.init`. Without a dashboard to watch it, metrics and the log monitor take a few percent of a laptop."""
    quiet = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
    context = ray.init(_temp_dir=str(scratch), _system_config={} if watched else quiet, **options)
    if not watched:
        ray._private.worker._global_node.kill_log_monitor()  # type: ignore[attr-defined]
    return context


def system_memory() -> int:
    """psutil gives the machine's, also in a container that may use less."""
    from ray._common.utils import get_system_memory

    return get_system_memory()


def kuberay_autoscaler_config(cluster: str, namespace: str) -> dict[str, Any] | None:
    """Ray has no public way for a job to ask what its cluster may grow to."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    definition = KubernetesHttpApiClient(namespace).get(f"rayclusters/{cluster}")
    autoscales = definition["spec"].get("enableInTreeAutoscaling")
    return _derive_autoscaling_config_from_ray_cr(definition) if autoscales else None


def trainer_without_cleaner() -> type:
    """Train's cleaner of placement groups is one more process for each trial, and fails without the dashboard."""
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list:
            callbacks = super()._create_default_callbacks()  # type: ignore[misc]
            return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]

    return Trainer


def pause_before_restart(seconds: float) -> Any:
    """A Train callback. When a driver dies, its controller can outlive its workers by a moment and reserve new ones.

    Ray never frees that reservation, so the node would stay up for good.
    """
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback

    class Pause(WorkerGroupCallback):
        started = False

        def before_worker_group_start(self, worker_group_context: Any) -> None:
            time.sleep(seconds * self.started)
            self.started = True

    return Pause()


def is_lost_worker(error: Exception) -> bool:
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    return isinstance(error, WorkerHealthCheckFailedError)
