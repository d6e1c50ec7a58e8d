"""How the workers of a fit on one machine find each other without opening a port."""

import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend


@dataclass
class LocalTorchConfig(TorchConfig):
    """Torch's TCP store listens on every interface, so this meets in a file. A lone worker meets nobody."""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        size = len(worker_group)
        if size > 1:
            meeting = f"file://{ray._private.worker._global_node.get_session_dir_path()}/{uuid.uuid4().hex}"
            settings = {"backend": backend_config.backend, "world_size": size, "init_method": meeting}
            start = worker_group.execute_single_async
            ray.get([start(rank, _setup_torch_process_group, world_rank=rank, **settings) for rank in range(size)])
