"""What makes a step fast on the device at hand."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from mammo_ray.training.cpu_kernels import use_fast_kernels
from mammo_ray.training.cuda_graphs import CudaGraphRunner


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype
    compile: bool = False

    @classmethod
    def choose(cls, device: torch.device, precision: str, compile: bool = False) -> Self:
        if precision == "float32":
            dtype = torch.float32
        elif device.type == "cuda":
            # Older cards only emulate bfloat16.
            dtype = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
        else:
            dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
        return cls(device, dtype, compile)

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    def autocast(self) -> AbstractContextManager:
        # A CUDA graph must cast the weights anew at each replay.
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def exact(self) -> AbstractContextManager:
        """True float32: cuDNN would otherwise round convolutions to TF32."""
        return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def reseed(self, seed: int) -> None:
        on_card = self.device.type == "cuda"
        generator = (
            torch.cuda.default_generators[self.device.index or 0] if on_card else torch.default_generator
        )
        generator.manual_seed(seed)

    def move(self, module: nn.Module, fast_kernels: bool) -> None:
        # A plug-in's backbone may call `view`, which channels-last would break.
        layout = torch.channels_last if getattr(module, "of_timm", True) else torch.preserve_format
        module.to(self.device, memory_format=layout)  # type: ignore[call-overload]
        # cuDNN's search for kernels stays off: on an H100 only a fit of over 200 epochs repays it.
        if self.device.type == "cpu" and fast_kernels:
            use_fast_kernels(module)

    def fast_forward(self, backbone: nn.Module, cuda_graphs: bool) -> Callable[[Tensor], Tensor]:
        forward = _compiled_for_first_batch(backbone) if self.compile else backbone
        return CudaGraphRunner(backbone, forward) if self.device.type == "cuda" and cuda_graphs else forward


def _compiled_for_first_batch(backbone: nn.Module) -> Callable[[Tensor], Tensor]:
    """Validation and an epoch's last, shorter batch would each cost a compilation that they cannot repay."""
    compiled = torch.compile(backbone, dynamic=False)
    first: dict[str, tuple[int, bool]] = {}

    def forward(pictures: Tensor) -> Tensor:
        kind = len(pictures), backbone.training
        return (compiled if first.setdefault("kind", kind) == kind else backbone)(pictures)

    return forward
