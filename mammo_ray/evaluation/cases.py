"""Predictions as cases to be counted: views, lesions or images."""

from typing import Literal

import numpy as np
import pandas as pd

Level = Literal["view", "lesion", "image"]
_FIT = ["seed", "fold"]
_ID = {"view": "sample_id", "lesion": "lesion_id", "image": "image_id"}


def link_samples(rows: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Adds `sample`, each row's position in `samples`, and `copy`, for a leak arm's augmented copies."""
    known = pd.MultiIndex.from_frame(samples[["dataset", "sample_id"]])
    direct = known.get_indexer(pd.MultiIndex.from_frame(rows[["dataset", "sample_id"]]))
    originals = rows["sample_id"].astype(str).str.replace(r"#\d+$", "", regex=True)
    copied = known.get_indexer(pd.MultiIndex.from_arrays([rows["dataset"], originals]))
    return rows.assign(sample=np.where(direct >= 0, direct, copied), copy=direct < 0)


def own_level(rows: pd.DataFrame) -> Level:
    """What one prediction of this arm is."""
    return "view" if (rows["unit"] == "roi").any() else "image"


def at_level(rows: pd.DataFrame, level: Level) -> pd.DataFrame:
    """One arm's rows, joined within each fit. A case with any malignant part is malignant."""
    if level == own_level(rows):
        return rows
    if level == "lesion":
        rows = rows.assign(
            threshold=rows["lesion_threshold"], lesion_id=rows["lesion_id"].fillna(rows["sample_id"])
        )
    grouped = rows.groupby([*_FIT, "dataset", "patient", _ID[level]], sort=False, as_index=False)
    return grouped.agg(
        label=("label", "max"),
        score=("score", "mean" if level == "lesion" else "max"),
        threshold=("threshold", "first"),
    )


def ensemble_of_folds(rows: pd.DataFrame) -> pd.DataFrame:
    """Where every fold scored every sample: one row for each seed, with the folds' mean score and cuts."""
    averaged = ["score", "threshold", "lesion_threshold"]
    means = rows.groupby(["seed", "dataset", "sample_id"])[averaged].transform("mean")
    joined = rows.assign(fold=rows["fold"].min(), **{name: means[name] for name in averaged})
    return joined.drop_duplicates(["seed", "dataset", "sample_id"])


def in_both(first: pd.DataFrame, second: pd.DataFrame, level: Level) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two arms' cases, cut down to those that both scored with the same seed in the same fold."""
    keys = [pd.MultiIndex.from_frame(cases[[*_FIT, "dataset", _ID[level]]]) for cases in (first, second)]
    return first[keys[0].isin(keys[1])], second[keys[1].isin(keys[0])]


def count_cases(cases: pd.DataFrame, level: Level) -> dict[str, int]:
    """Each case counts once, however many fits scored it."""
    distinct = cases.drop_duplicates(["dataset", "patient", _ID[level]])
    malignant = distinct["label"].to_numpy() == 1
    patients = distinct["patient"].to_numpy()
    return {
        "cases": len(distinct),
        "malignant": int(malignant.sum()),
        "patients": len(set(patients)),
        "patients_in_smaller_class": min(len(set(patients[malignant])), len(set(patients[~malignant]))),
    }
