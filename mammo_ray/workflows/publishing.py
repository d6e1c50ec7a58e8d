"""From finished fits to a run's tables, results, models and report."""

import json
import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from mammo_ray import __version__
from mammo_ray.datasets.store import RECOGNISING, picture_column
from mammo_ray.evaluation.results import compute_results
from mammo_ray.imaging.picture import Picture
from mammo_ray.inference.gallery import worst_misses
from mammo_ray.inference.packaging import Packager, scoring_plugins
from mammo_ray.inference.scorer import Scorer
from mammo_ray.inference.starting import StartingModel
from mammo_ray.report.contents import RunContents
from mammo_ray.report.page import render_report
from mammo_ray.storage import Location, record_bytes
from mammo_ray.studies.cohort import Cohort
from mammo_ray.studies.loading import study_yaml
from mammo_ray.studies.predictions import (
    ScoredFold,
    cell_stage_notes,
    predictions_table,
    score_folds,
    summarise_arms,
)
from mammo_ray.studies.records import DatasetSummary, Miss, RunRecord
from mammo_ray.studies.run_folder import RUN_RECORD, Launch
from mammo_ray.studies.state import StudyState


def publish(
    cohort: Cohort,
    state: StudyState,
    launch: Launch,
    start: StartingModel | None,
    failures: Mapping[str, str],
    began: float,
) -> tuple[dict[str, Any], list[str]]:
    """Gives the results, and the fits that are missing with their reasons."""
    study = cohort.study
    folds, problems = score_folds(state)
    predictions, splits = predictions_table(folds), cohort.splits()
    samples = cohort.samples.drop(columns=[*RECOGNISING, "fingerprint"])
    results = compute_results(predictions, samples, study.evaluation, problems)
    missing = _missing(state, failures)

    packager = Packager(cohort, state, results, start.record if start else None)
    outputs: dict[str, bytes | Location] = {}
    misses: list[Miss] = []
    pictures: dict[str, bytes] = {}
    for name, arm in study.arms.items():
        own = [fold for fold in folds if fold.arm == name and fold.seed == study.seed]
        if own and not arm.leak:
            # An ensemble that silently lacked a fold would not be the model that the figures describe.
            if all(state.settled(member) for member in state.plan.members if member.arm == name):
                outputs |= {f"models/{name}/{file}": content for file, content in packager.files(own).items()}
            arm_misses, arm_pictures = _gallery(own, packager)
            misses, pictures = misses + arm_misses, pictures | arm_pictures

    record = RunRecord(
        version=__version__,
        arms=summarise_arms(state),
        datasets=[
            DatasetSummary(name=name, given_as=cohort.given_as[name], card=data.card.model_dump(mode="json"))
            for name, data in cohort.datasets.items()
        ],
        notes=[*cohort.notes, *cell_stage_notes(state)],
        missing=missing,
        misses=misses,
        seconds=time.monotonic() - began,
    )
    contents = RunContents(launch.run.name, study, record, samples, splits, predictions, results, pictures)
    tables = {"samples": samples, "splits": splits, "predictions": predictions}
    outputs |= {f"{name}.parquet": table.to_parquet(index=False) for name, table in tables.items()}
    outputs |= {"study.yaml": study_yaml(study), "results.json": json.dumps(results, indent=1).encode()}
    launch.publish(outputs | pictures | render_report([contents]) | {RUN_RECORD: record_bytes(record)})
    return results, missing


def _missing(state: StudyState, failures: Mapping[str, str]) -> list[str]:
    reasons = {fit.label: failures.get(fit.name, "not started") for fit in state.unfinished()}
    return [f"{label}: {reason}" for label, reason in reasons.items()]


def _gallery(folds: list[ScoredFold], packager: Packager) -> tuple[list[Miss], dict[str, bytes]]:
    by_number = {fold.fold: fold for fold in folds}

    def model_of(number: int) -> Scorer:
        fold = by_number[number]
        return Scorer(
            packager.record([fold]), packager.state.store.run, scoring_plugins([fold]), packager.weights(fold)
        )

    def picture_of(row: pd.Series) -> Picture:
        picture_id = row[picture_column(row["unit"])]
        return packager.cohort.datasets[row["dataset"]].read_pictures(row["unit"], [picture_id])[picture_id]

    rows = pd.concat([fold.rows for fold in folds])
    return worst_misses(rows[rows["role"] == "test"], model_of, picture_of)
