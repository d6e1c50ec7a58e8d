"""What a run stores about its fits and itself, beside its tables."""

from typing import Any

from pydantic import BaseModel

from mammo_ray.settings import Scheme, Unit
from mammo_ray.storage import Record
from mammo_ray.training.history import Epoch, Outcome


class FitRecord(Record):
    """Closes a fit. Its files lie in the folder `attempt` beside it."""

    attempt: str
    outcome: Outcome
    history: list[Epoch]
    kept_epoch: int
    steps: int
    device: str
    precision: str
    workers: int
    checksums: dict[str, str] = {}
    """Of the weights, by part."""


class FitSummary(BaseModel):
    """One fit as an arm used it. A stage that folds or arms share appears under each arm, with one `name`."""

    name: str
    stage: str
    member: int
    seed: int
    fold: int | None
    """None for a stage that all folds share."""
    tested: bool
    """The arm's last stage."""
    chosen: dict[str, Any] = {}
    """The values that a search chose."""
    record: FitRecord | None
    """None where the fit is missing, or never ran because its parent diverged."""


class Candidate(BaseModel):
    """One draw of a search in one fold, as it stood at the last rung that it reached."""

    name: str
    member: int
    seed: int
    fold: int
    settings: dict[str, Any]
    epochs: int
    validation_auc: float | None
    chosen: bool


class ArmSummary(BaseModel):
    unit: Unit
    scheme: Scheme
    """Anything but `patient` leaks."""
    shuffled_labels: bool
    fits: list[FitSummary]
    candidates: list[Candidate] = []


class DatasetSummary(BaseModel):
    name: str
    """As in the tables' `dataset` column."""
    given_as: str
    """`mammograms`, `cells`, `external` and so on."""
    card: dict[str, Any]


class Miss(BaseModel):
    """One of an arm's worst test errors. Pictures are PNG files named relative to the run folder."""

    arm: str
    dataset: str
    sample_id: str
    label: int
    score: float
    picture: str
    explanation: str | None = None


class RunRecord(Record):
    """`run.json`."""

    format: int = 2
    version: str
    arms: dict[str, ArmSummary]
    datasets: list[DatasetSummary]
    notes: list[str]
    """Findings of the audits and the split, free of patient and sample ids."""
    missing: list[str]
    """Fits that did not finish, each with its reason."""
    misses: list[Miss]
    seconds: float
    """Wall-clock time of the launch that wrote this record."""
