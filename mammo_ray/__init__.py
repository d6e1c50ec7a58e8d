"""Benign/malignant breast-mass classifiers from mammograms, trained on Ray. Research software."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that `--help` and Ray's workers import only what they need.
_PUBLIC = {
    "ingest": "mammo_ray.workflows.ingest",
    "run": "mammo_ray.workflows.run",
    "predict": "mammo_ray.workflows.predict",
    "load_model": "mammo_ray.inference.model",
    "read_image": "mammo_ray.imaging.reader",
    "UserError": "mammo_ray.errors",
    "IncompleteRunError": "mammo_ray.errors",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'mammo_ray' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
