"""The workers of one fit, and what they exchange."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, items: np.ndarray) -> np.ndarray:
        """This worker's run of `items`. Joined in rank order the runs are `items` again; some may be empty."""
        return np.array_split(items, self.world_size)[self.rank]

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the workers, in one exchange."""
        if self.world_size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank zero's value, for decisions that must not differ between workers."""
        return self.all_gather(value if self.is_rank_zero else None)[0]

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give all workers rank zero's batch-norm statistics."""
        if self.world_size > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, src=0)
