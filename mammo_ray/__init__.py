"""Benign/malignant breast-mass classifiers from mammograms, trained on Ray. Research software."""

from importlib import import_module
from typing import Any

from mammo_ray.process import environment

__version__ = "0.1.0"

# Loaded on first use, so that `--help` and Ray's workers import only what they need.
_PUBLIC = {
    "ingest": "mammo_ray.workflows.ingest",
    "run": "mammo_ray.workflows.run",
    "predict": "mammo_ray.workflows.predict",
    "open_run": "mammo_ray.workflows.finished_run",
    "open_dataset": "mammo_ray.datasets.store",
    "load_model": "mammo_ray.inference.model",
    "read_image": "mammo_ray.imaging.reader",
    "register_network": "mammo_ray.plugins",
    "register_loss": "mammo_ray.plugins",
    "register_task": "mammo_ray.plugins",
    "Task": "mammo_ray.tasks.task",
    "Classification": "mammo_ray.tasks.classification",
    "UserError": "mammo_ray.errors",
    "IncompleteRunError": "mammo_ray.errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'mammo_ray' has no attribute {name!r}")
    # OpenCV and scikit-learn set variables when they are imported.
    with environment():
        return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_PUBLIC])
