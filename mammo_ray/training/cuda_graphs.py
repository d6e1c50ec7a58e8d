"""A backbone's passes as CUDA graphs. At these batch sizes a card otherwise waits for each kernel's launch."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

_REHEARSALS = 2


@dataclass
class _Recording:
    pictures: Tensor
    features: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    features_gradient: Tensor
    gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)


class CudaGraphRunner:
    """Stands in for `forward`, which runs `module`. Each backward pass must come before the next call.

    Torch's `make_graphed_callables` takes one batch size, changes batch-norm statistics while it warms up, and
    passes each gradient through autograd again.
    """

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor]) -> None:
        self._module, self._forward = module, forward
        self._stream, self._memory = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._recordings: dict[tuple, _Recording | None] = {}

    def __call__(self, pictures: Tensor) -> Tensor:
        kind = len(pictures), self._module.training, torch.is_grad_enabled()
        if kind not in self._recordings:
            # Recording must leave no trace: a resumed fit records at another step than an undisturbed one.
            statistics = [buffer.clone() for buffer in self._module.buffers()]
            with torch.random.fork_rng([pictures.device]):
                self._recordings[kind] = self._record(pictures.clone())
            self._module.zero_grad()
            for buffer, before in zip(self._module.buffers(), statistics, strict=True):
                buffer.data.copy_(before)
        if (recording := self._recordings[kind]) is None:
            return self._forward(pictures)
        recording.pictures.copy_(pictures)
        recording.forward.replay()
        features = recording.features.clone()
        if recording.gradients:
            features.requires_grad_().register_hook(partial(_backward, recording))
        return features

    def _record(self, pictures: Tensor) -> _Recording | None:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(_REHEARSALS):
                self._rehearse(pictures)
            if self._waits_for_the_host(pictures):
                torch.cuda.synchronize()
                return None
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(forward, self._memory, self._stream):
            features = self._forward(pictures)
        recording = _Recording(pictures, features.detach(), forward, backward, torch.empty_like(features))
        if features.requires_grad:
            with (
                torch.cuda.graph(backward, self._memory, self._stream),
                torch.autocast("cuda", enabled=False),
            ):
                features.backward(recording.features_gradient)
            recording.gradients = [(weight, weight.grad) for weight in self._module.parameters()]
        return recording

    def _rehearse(self, pictures: Tensor) -> None:
        features = self._forward(pictures)
        if features.requires_grad:
            with torch.autocast("cuda", enabled=False):
                features.sum().backward()
            self._module.zero_grad()

    def _waits_for_the_host(self, pictures: Tensor) -> bool:
        """Some of timm's models do, and cannot be recorded."""
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._rehearse(pictures)
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False


def _backward(recording: _Recording, features_gradient: Tensor) -> None:
    recording.features_gradient.copy_(features_gradient)
    recording.backward.replay()
    for weight, gradient in recording.gradients:
        weight.grad = gradient
