"""What Tune's dashboards and the trackers are told about a trial: settings and figures, never ids or pixels."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray.tune.utils import flatten_dict

from mammo_ray.studies.plan import Fit
from mammo_ray.training.history import Epoch


def trial_config(name: str, fits: Sequence[Fit]) -> dict[str, Any]:
    """Under the keys that `--set` takes. Where fits share a trial and differ, their values are joined by +."""
    described = [_described(fit) for fit in fits]
    config: dict[str, Any] = {"trial": name}
    for key in dict.fromkeys(key for each in described for key in each):
        values = [each.get(key) for each in described]
        config[key] = values[0] if len(set(values)) == 1 else "+".join(map(str, values))
    return config


def trial_metrics(epochs: Mapping[Fit, Epoch], shared: bool) -> dict[str, float]:
    """In a trial that several fits share, each figure's name starts with its fit's label."""
    metrics = {
        f"{fit.label}/{name}" if shared else name: value
        for fit, epoch in epochs.items()
        for name, value in epoch.model_dump(exclude_none=True).items()
    }
    # The loggers plot against this, and Tune would count it from 1 again after each pause or restart.
    return metrics | {"training_iteration": max(epoch.epoch for epoch in epochs.values())}


def _described(fit: Fit) -> dict[str, Any]:
    settings = flatten_dict(fit.stage.model_dump(mode="json", exclude={"name"}), delimiter=".")
    plain = {key: str(value) if isinstance(value, list) else value for key, value in settings.items()}
    return {
        "arm": fit.arm,
        "stage": fit.stage.name,
        "fold": fit.fold,
        "seed": fit.seed,
        "fit": fit.name,
    } | plain
