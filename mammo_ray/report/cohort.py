"""The sections on the data: who was studied, what was left out, and whether the split holds."""

from typing import Any

import pandas as pd

from mammo_ray.report.blocks import Block, Bullets, Cell, Notice, Table, Text, count
from mammo_ray.report.contents import RunContents
from mammo_ray.report.performance import LONG_TABLE
from mammo_ray.report.wording import SPLIT_NAMES, listed

_EXAMPLES = 3
_ROLES = ("train", "validation", "test", "external")


def cohort(run: RunContents) -> list[Block]:
    datasets = run.record.datasets if run.record else []
    roles = {dataset.name: dataset.given_as for dataset in datasets}
    rows: list[list[Cell]] = []
    for name, part in run.samples.groupby("dataset", sort=False):
        lesions = part[part["has_lesion"].astype(bool)]
        malignant = part["label"] == 1
        counts = [
            part["patient"].nunique(),
            part.loc[malignant, "patient"].nunique(),
            part["image_id"].nunique(),
            lesions["lesion_id"].nunique(),
            int((~malignant).sum()),
            int(malignant.sum()),
        ]
        rows.append([str(name), roles.get(str(name), "scored"), *map(count, counts)])
    headings = [
        "Dataset",
        "Given as",
        "Patients",
        "With a cancer",
        "Images",
        "Lesions",
        "Benign",
        "Malignant",
    ]
    caption = (
        "The cohort. Benign and malignant count samples: one view of one lesion, or an image without any."
    )
    excluded = [
        row for dataset in datasets for row in _exclusions(dataset.name, dataset.card.get("excluded", []))
    ]
    named = any(row[3] for row in excluded)
    notes = [f"{dataset.name}: {note}" for dataset in datasets for note in dataset.card.get("notes", [])]
    return [
        Table("cohort", caption, headings, rows),
        Table(
            "exclusions",
            "What was left out when the data was ingested, and why.",
            ["Dataset", "Reason", "Left out", *(["For example"] if named else [])],
            [row if named else row[:3] for row in excluded],
            grouped=True,
            folded=len(excluded) > LONG_TABLE,
        ),
        Text(["Nothing was left out when the data was ingested."] if datasets and not excluded else []),
        Bullets(notes),
    ]


def split_audit(run: RunContents) -> list[Block]:
    """Counted afresh from the split and the predictions, trusting nothing that the run says about itself."""
    if run.splits is None or run.splits.empty:
        return []
    rows: list[list[Cell]] = []
    roles = [role for role in _ROLES if (run.splits["role"] == role).any()]
    for (scheme, fold), part in run.splits.groupby(["scheme", "fold"]):
        patients = part.groupby("role")["patient"].nunique()
        label = SPLIT_NAMES[scheme] + ("" if scheme == "patient" else " [leaks]")
        rows.append(
            [label, str(fold), *(count(patients.get(role, 0)) for role in roles), count(_straddling(part))]
        )
    headings = ["Split by", "Fold", *(role.capitalize() for role in roles), "On two sides"]
    caption = "Patients in each part of each fold, counted again from the saved split."
    passed = (
        "In the split by patient, nobody is on two sides of a fold and no sample is tested in two. Each test "
        "prediction is of one of its fold's test patients, and none was made twice."
    )
    notice = audit_notice(run)
    sound = (run.splits["scheme"] == "patient").any() and not notice.points
    return [
        Text([passed] if sound else []),
        notice,
        Table("split", caption, headings, rows, grouped=True, folded=len(rows) > LONG_TABLE),
        Bullets(run.record.notes if run.record else []),
    ]


def audit_notice(run: RunContents) -> Notice:
    found = (
        {} if run.splits is None else _faults(run.splits[run.splits["scheme"] == "patient"], run.predictions)
    )
    faults = [f"{fault}: {number:,}." for fault, number in found.items() if number]
    return Notice("The split audit failed, so these results cannot be trusted", faults)


def _faults(split: pd.DataFrame, predictions: pd.DataFrame) -> dict[str, int]:
    tested = split[split["role"] == "test"]
    scored = predictions[(predictions["role"] == "test") & (predictions["scheme"] == "patient")]
    keys = [pd.MultiIndex.from_frame(rows[["fold", "patient"]]) for rows in (scored, tested)]
    sample = ["dataset", "sample_id"]
    return {
        "Patients on two sides of a fold": sum(_straddling(part) for _, part in split.groupby("fold")),
        "Samples tested in more than one fold": tested.duplicated(sample).sum(),
        "Test predictions of patients outside their fold's test set": (~keys[0].isin(keys[1])).sum(),
        "Test predictions made twice": scored.duplicated(["arm", "seed", *sample]).sum(),
    }


def _straddling(fold: pd.DataFrame) -> int:
    return int((fold.groupby("patient")["role"].nunique() > 1).sum())


def _exclusions(dataset: str, excluded: list[dict[str, Any]]) -> list[list[Cell]]:
    by_reason: dict[str, list[str]] = {}
    for entry in excluded:
        by_reason.setdefault(entry["reason"], []).append(entry["what"])
    return [
        [dataset, reason, count(len(items)), listed([item for item in items[:_EXAMPLES] if item])]
        for reason, items in sorted(by_reason.items(), key=lambda pair: -len(pair[1]))
    ]
