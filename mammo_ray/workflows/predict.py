"""Score new data with a saved model and, where it has labels, evaluate."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mammo_ray.datasets.store import NORMAL, picture_column
from mammo_ray.errors import UserError
from mammo_ray.inference.model import Model, load_model
from mammo_ray.inference.provenance import blind_spot
from mammo_ray.inference.record import ModelRecord
from mammo_ray.inference.scoring import SCORE_COLUMNS, score_here, scores_table
from mammo_ray.inference.sources import BoxGiven, Scorable, Source, SpacingGiven, open_source
from mammo_ray.process import environment
from mammo_ray.progress import progress_bar
from mammo_ray.report.spreadsheet import csv_bytes
from mammo_ray.settings import Evaluation
from mammo_ray.storage import Location, LocationLike
from mammo_ray.studies.predictions import COLUMNS

# Below this many samples, starting workers and loading the model in each takes longer than it saves.
LARGE_JOB = 200
_REPORT_FILES = ("report.html", "figures", "tables", "results.json")


@dataclass(frozen=True)
class Prediction:
    scores: pd.DataFrame
    notes: list[str]
    results: dict[str, Any] | None = None
    report: Location | None = None


@environment()
def predict(
    model: LocationLike,
    source: Scorable,
    out: LocationLike,
    box: BoxGiven = None,
    spacing_mm: SpacingGiven = None,
    explain: LocationLike | None = None,
    plugins: LocationLike | Sequence[LocationLike] = (),
) -> Prediction:
    """Score new data and write the scores, as `mammo-ray predict` does. Labelled data also gets a report.

    Args:
        model: A run's `models/<arm>`, or one `fold-K` in it.
        source: An image file, an array, a manifest, a DataFrame or a dataset.
        out: The CSV file to write. The report goes into a folder beside it.
        box: One image's lesion as x, y, width and height, in pixels from the top left.
        spacing_mm: One image's pixel size, where its file gives none.
        explain: A folder for Grad-CAM pictures.
        plugins: The files or modules that register the model's network or task.

    Returns:
        The `scores` as a DataFrame, the `notes`, and for labelled data the `results` and the `report`.

    Example:
        >>> done = mammo_ray.predict("runs/first/models/recommended", "manifest.csv", out="scores.csv")
        >>> done.scores["score"].describe()
    """
    target = Location.of(out)
    _require_replaceable(target)
    target.parent.require_writable(exclusively=False)
    loaded = load_model(model, plugins)
    opened = open_source(source, loaded.record, box, spacing_mm)
    files = Location.of("." if isinstance(source, np.ndarray | pd.DataFrame) else source)
    scored = _scored(loaded, opened, files, Location.of(explain) if explain else None)
    scores = scores_table(scored, opened, loaded.record)
    target.write_bytes(csv_bytes(scores[SCORE_COLUMNS]))

    folder = target.parent / f"{target.name.rsplit('.', 1)[0]}-report"
    # An earlier report would pass for that of these scores.
    for name in _REPORT_FILES if (folder / "results.json").exists() else ():
        (folder / name).remove()

    notes = _notes(scores, loaded.record)
    if loaded.record.normal_images == "negative":
        scores = scores.assign(label=scores["label"].replace(NORMAL, 0))
    elif normal := (scores["label"] == NORMAL).sum():
        notes.append(
            f"{normal} normal images are left out of every figure, as they were in the model's study."
        )
    usable = scores[scores["label"].isin([0, 1]) & scores["score"].notna() & ~scores["seen_in_training"]]
    if usable.empty:
        return Prediction(scores, notes)
    if reason := blind_spot(loaded.record.seen, opened.ids):
        notes.append(f"There are no figures, because the model's data could leak into this data: {reason}")
        return Prediction(scores, notes)
    results = _evaluate(usable, opened, loaded.record, notes, folder)
    return Prediction(scores, notes, results, folder / "report.html")


def _require_replaceable(target: Location) -> None:
    target.require_reachable()
    header = ",".join(SCORE_COLUMNS[:3]).encode()
    if target.is_dir() or (target.exists() and (held := target.read_bytes()) and header not in held[:100]):
        raise UserError(f"{target} exists and is not a file of scores. Give --out another name.")


def _scored(model: Model, source: Source, files: Location, explain: Location | None) -> list[pd.DataFrame]:
    if source.count >= LARGE_JOB:
        from mammo_ray.engine.prediction import score_with_ray
        from mammo_ray.engine.session import has_cluster, ray_session

        if has_cluster():
            with ray_session([model.folder, files, *([explain] if explain else [])]) as capacity:
                return _with_progress(score_with_ray(model, source.parts, explain, capacity), source)
    return _with_progress(score_here(model, source.parts, explain), source)


def _with_progress(scored: Iterable[pd.DataFrame], source: Source) -> list[pd.DataFrame]:
    parts = []
    with progress_bar("Scoring", source.count) as update:
        for part in scored:
            parts.append(part)
            update(sum(map(len, parts)))
    return parts


def _notes(scores: pd.DataFrame, record: ModelRecord) -> list[str]:
    notes = (
        ["This model was trained on phantoms. Its scores say nothing of real breasts."]
        if record.phantom
        else []
    )
    if record.supplied_weights:
        notes.append(
            "This model started from weights whose patients are unknown, so it may have seen some of these."
        )
    if not all(fold.calibration.fitted for fold in record.folds):
        notes.append("Not every fold of this model is calibrated, so its scores are not probabilities.")
    if seen := scores["seen_in_training"].sum():
        notes.append(
            f"The model has seen the patient or picture of {seen} of the {len(scores)} samples. "
            "They are marked in the scores and left out of every figure."
        )
    for problem, names in scores[scores["problem"] != ""].groupby("problem")["sample_id"]:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        notes.append(f"No score, because {problem}: {listed}.")
    departures = scores[scores["problem"] == ""]["outside_training_data"].str.split("; ").explode()
    for words, count in departures[departures != ""].value_counts().items():
        notes.append(f"{count} of {len(scores)} samples: {words}. Their scores may be unreliable.")
    return notes


def _evaluate(
    rows: pd.DataFrame, source: Source, record: ModelRecord, notes: list[str], folder: Location
) -> dict[str, Any]:
    from mammo_ray.evaluation.results import compute_results
    from mammo_ray.report.contents import RunContents
    from mammo_ray.report.page import render_report

    settings = Evaluation()
    if unknown := rows["patient_id"].isna().sum():
        # Resampling rows as if they were patients would make every interval too narrow.
        settings = settings.model_copy(update={"resamples": 0})
        notes.append(
            f"{unknown} labelled samples have no patient_id, so there are no intervals, each lesion is counted "
            "as a patient, and only pictures were checked against the training data. Add the column."
        )
    ids = {name: rows[name].astype(object).fillna(rows["lesion_id"]) for name in ("patient_id", "patient")}
    rows = rows.assign(dataset=source.name, label=rows["label"].astype(int), **ids)
    tested = rows.sort_values("label", ascending=False, kind="stable").drop_duplicates(
        picture_column(record.unit)
    )
    predictions = tested.assign(
        arm=record.arm, seed=0, fold=0, role="test", unit=record.unit, scheme="patient"
    ).assign(
        threshold=record.threshold,
        lesion_threshold=record.lesion_threshold,
        calibrated=all(fold.calibration.fitted for fold in record.folds),
    )[COLUMNS]
    samples = rows.drop(columns=SCORE_COLUMNS[1:])
    results = compute_results(predictions, samples, settings, {})
    contents = RunContents(source.name, None, None, samples, None, predictions, results, {}, notes)
    for name, content in (
        {"results.json": json.dumps(results, indent=1).encode()} | render_report([contents])
    ).items():
        (folder / name).write_bytes(content)
    return results
