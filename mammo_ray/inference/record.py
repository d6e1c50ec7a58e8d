"""`model.json`: all that a model needs beside its weights."""

from typing import Any

from pydantic import BaseModel

from mammo_ray.errors import UserError
from mammo_ray.evaluation.calibration import Calibration
from mammo_ray.inference.provenance import Domain, Seen
from mammo_ray.settings import Stage, Unit
from mammo_ray.storage import Location, Record

MODEL_RECORD = "model.json"


class SavedNetwork(BaseModel):
    fit: str
    stage: Stage
    backbone: str
    head: str
    """Both are safetensors files, named relative to the record."""
    checksums: dict[str, str] = {}
    """For `backbone` and `head`."""


class SavedFold(BaseModel):
    """The log-odds of its networks are averaged, then calibrated."""

    fold: int
    networks: list[SavedNetwork]
    calibration: Calibration


class ModelRecord(Record):
    """The model's score is the mean of its folds' calibrated probabilities."""

    format: int = 2
    version: str
    study: str
    arm: str
    unit: Unit
    folds: list[SavedFold]
    threshold: float
    lesion_threshold: float
    trained_on: list[Seen]
    validated_on: list[Seen]
    """Both include what the models that it started from saw."""
    domain: Domain
    picture_format: int = 1
    """Of the datasets that it learnt from. New files are cropped as those were."""
    plugins: dict[str, str] = {}
    """By the digest of its source, each module that offers one of its networks or tasks."""
    supplied_weights: bool = False
    """It descends from a user's checkpoint, whose patients are unknown."""
    normal_images: str = "leave_out"
    phantom: bool
    metrics: dict[str, Any]
    """The arm's entry in the run's `results.json`, as far as it is headline figures."""

    @property
    def seen(self) -> list[Seen]:
        return self.trained_on + self.validated_on


def read_model_record(folder: Location) -> ModelRecord:
    folder.require_reachable()
    if not folder.is_dir() or not (folder / MODEL_RECORD).exists():
        near = [model for parent in (folder, folder / "models") for model in parent.children()]
        found = [str(model) for model in near if model.is_dir() and (model / MODEL_RECORD).exists()]
        remedy = f"Try {' or '.join(found)}." if found else "A run writes its models to models/<arm>."
        raise UserError(f"{folder} is not a model: it has no {MODEL_RECORD}. {remedy}")
    record = (folder / MODEL_RECORD).read_record(ModelRecord)
    for name in (file for fold in record.folds for net in fold.networks for file in (net.backbone, net.head)):
        if not (folder / name).exists():
            raise UserError(f"The model {folder} lacks its weights {name}. Copy the whole folder again.")
    return record
