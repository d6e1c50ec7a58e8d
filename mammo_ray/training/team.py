"""The workers of one fit, and what they exchange."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: np.ndarray) -> np.ndarray:
        """This worker's run of `items`. Joined in rank order the runs are `items` again; some may be empty."""
        return np.array_split(items, self.size)[self.rank]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its sum over the workers, in one exchange."""
        if self.size > 1:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
                tensor.copy_(total.view(tensor.shape))

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def leaders(self, value: Any) -> Any:
        """The leader's value, for decisions that must not differ between workers."""
        return self.gather(value if self.leads else None)[0]

    def align_buffers(self, module: nn.Module) -> None:
        """Give all workers the leader's batch-norm statistics."""
        if self.size > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, src=0)
