"""Losses from logits and integer labels to one value for each sample."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mammo_ray.settings import Training

Loss = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits, labels, reduction="none")


def focal(logits: Tensor, labels: Tensor, gamma: float) -> Tensor:
    """torchvision's takes one logit, and a stage on cells has a class for each line."""
    surprise = cross_entropy(logits, labels)
    # Below a gamma of 1, the power has no finite slope at 0.
    return surprise * (-torch.expm1(-surprise)).clamp_min(1e-12) ** gamma


def built_in_losses(settings: Training) -> dict[str, Loss]:
    return {"cross_entropy": cross_entropy, "focal": partial(focal, gamma=settings.focal_gamma)}


def smoothed(loss: Loss, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Label smoothing for any loss: a share of it is taken against every class in turn."""
    if loss is cross_entropy:
        return functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    # A loss that gives its batch's mean counts as that value for each sample.
    own = loss(logits, labels).expand(len(labels))
    if not smoothing:
        return own
    each = [loss(logits, torch.full_like(labels, label)) for label in range(logits.shape[1])]
    return (1 - smoothing) * own + smoothing * torch.stack(each).mean(0)
