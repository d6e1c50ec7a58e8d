"""Optimisers."""

from typing import Any

import torch
from timm.optim import param_groups_layer_decay

from mammo_ray.networks.backbone import Backbone
from mammo_ray.settings import Training


def build_optimizer(backbone: Backbone, head: torch.nn.Module, settings: Training) -> torch.optim.Optimizer:
    modules: list[torch.nn.Module] = [head]
    groups: list[dict[str, Any]] = []
    if settings.layer_decay < 1:
        groups = param_groups_layer_decay(
            backbone.model, settings.weight_decay, layer_decay=settings.layer_decay
        )
    else:
        modules.append(backbone)
    trained = [value for module in modules for value in module.parameters() if value.requires_grad]
    groups += [
        {"params": [value for value in trained if value.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [value for value in trained if value.ndim <= 1], "weight_decay": 0.0},
    ]
    rate = settings.learning_rate
    match settings.optimizer:
        case "adagrad":
            # Older releases of torch fuse Adagrad only on the CPU.
            fused = trained[0].device.type == "cpu" or None
            return torch.optim.Adagrad(groups, rate, initial_accumulator_value=0.1, eps=1e-7, fused=fused)
        case "adam":
            return torch.optim.Adam(groups, rate, eps=1e-7, fused=True)
        case "adamw":
            return torch.optim.AdamW(groups, rate, fused=True)
        case "sgd":
            optimizer = torch.optim.SGD(groups, rate, momentum=settings.momentum, fused=True)
            # Torch leaves these uninitialised when float16's loss scaling skips the first step.
            for value in (value for group in groups for value in group["params"] if settings.momentum):
                optimizer.state[value]["momentum_buffer"] = torch.zeros_like(value)
            return optimizer
