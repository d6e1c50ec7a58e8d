"""The learning rate at each step. It needs no torch, so planning can use it too."""

import math

from mammo_ray.settings import Training


def learning_rate(settings: Training, step: int, steps_per_epoch: int) -> float:
    """For the step after `step` finished ones."""
    total = settings.epochs * steps_per_epoch
    factor = {
        "constant": 1.0,
        "exponential": settings.decay_rate ** (step // steps_per_epoch),
        "cosine": (1 + math.cos(math.pi * step / total)) / 2,
    }[settings.schedule]
    if settings.warmup:
        factor = min(factor, (step + 1) / (settings.warmup * total))
    return settings.learning_rate * factor
