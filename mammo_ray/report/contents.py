"""What a report is made from, and reading it back from a run folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import yaml

from mammo_ray.errors import UserError
from mammo_ray.evaluation.results import FORMAT
from mammo_ray.settings import Study
from mammo_ray.storage import Location
from mammo_ray.studies.records import RunRecord

_FILES = (
    "run.json",
    "study.yaml",
    "results.json",
    "samples.parquet",
    "splits.parquet",
    "predictions.parquet",
)


@dataclass(frozen=True)
class RunContents:
    """`study`, `record` and `splits` are None where a saved model scored labelled data."""

    name: str
    study: Study | None
    record: RunRecord | None
    samples: pd.DataFrame
    splits: pd.DataFrame | None
    predictions: pd.DataFrame
    results: dict[str, Any]
    pictures: Mapping[str, bytes]
    """PNG files, by the names that the record's misses give."""
    notes: list[str] = field(default_factory=list)
    """Warnings, shown above the finding."""


def read_run(location: Location) -> RunContents:
    location.require_reachable()
    for name in _FILES:
        if not (location / name).exists():
            raise UserError(
                f"{location} is not a finished run: it has no {name}. Give the folder that `mammo-ray run` "
                "wrote with --out, or repeat that command to finish it."
            )
    record = (location / "run.json").read_record(RunRecord)
    try:
        study = Study.model_validate(yaml.safe_load((location / "study.yaml").read_bytes()))
        results = json.loads((location / "results.json").read_bytes())
        samples, splits, predictions = ((location / name).read_table() for name in _FILES[3:])
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{location} holds a damaged file ({error}). Repeat its `mammo-ray run`.") from error
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise UserError(
            f"{location / 'results.json'} is not in format {FORMAT}, which this release reads. "
            "Repeat its `mammo-ray run`, which retrains nothing."
        )
    named = {name for miss in record.misses for name in (miss.picture, miss.explanation) if name}
    # Pictures may have been deleted before the folder was passed on; the gallery says so.
    pictures = {name: (location / name).read_bytes() for name in named if (location / name).exists()}
    return RunContents(location.name, study, record, samples, splits, predictions, results, pictures)
