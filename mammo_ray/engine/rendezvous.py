"""How the workers of a fit on one machine find each other without opening a port."""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig


@dataclass
class FileRendezvous(BackendConfig):
    """Stands in for `TorchConfig`, whose store listens on every interface. A lone worker meets nobody.

    It also spares each trial's controller the import of torch.
    """

    backend: str

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        if size > 1:
            meeting = f"file://{ray.get_runtime_context().get_temp_dir()}/{uuid.uuid4().hex}"
            start = worker_group.execute_single_async
            ray.get([start(rank, _join, backend_config.backend, meeting, rank, size) for rank in range(size)])


def _join(backend: str, meeting: str, rank: int, size: int) -> None:
    from torch import distributed

    distributed.init_process_group(backend, meeting, rank=rank, world_size=size)
