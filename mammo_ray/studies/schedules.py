"""Which fits are given too little training to learn. The limits are rules of thumb from docs/papers.md."""

from collections.abc import Iterable

from mammo_ray.studies.plan import Fit
from mammo_ray.training.schedule import learning_rate

_LEAST_STEPS = 100
# Adam's steps have the size of its rate. Those of Adagrad and SGD shrink with the gradient, so it is the sum
# of the rates that counts. This is a fifth of the transfer paper's sum.
_LEAST_SUMMED_RATE = 2.5
# Adagrad divides its rate by the root of its first accumulator.
_ADAGRAD_GAIN = 0.1**-0.5


def short_schedules(fits: Iterable[Fit]) -> list[str]:
    """A warning for each stage, from its shortest fit."""
    by_stage = {fit.stage: fit for fit in sorted(fits, key=lambda fit: -fit.steps)}
    short = {fit.stage.name: fit for fit in by_stage.values() if fit.steps and _is_short(fit)}
    return [
        f"the {name} stage gets {fit.steps:,} optimiser steps of {fit.stage.training.optimizer}, which is likely "
        "too few to learn. Raise epochs or training.passes."
        for name, fit in short.items()
    ]


def _is_short(fit: Fit) -> bool:
    training, per_epoch = fit.stage.training, fit.steps_per_epoch
    if fit.steps < _LEAST_STEPS or training.optimizer not in ("adagrad", "sgd"):
        return fit.steps < _LEAST_STEPS
    middles = range(per_epoch // 2, fit.steps, per_epoch)
    summed = per_epoch * sum(learning_rate(training, step, per_epoch) for step in middles)
    if training.optimizer == "sgd":
        summed /= (1 - training.momentum) * _ADAGRAD_GAIN
    return summed < _LEAST_SUMMED_RATE
