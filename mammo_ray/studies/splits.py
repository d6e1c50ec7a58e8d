"""Who trains, validates and tests in each fold."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mammo_ray.errors import UserError
from mammo_ray.evaluation.metrics import MIN_CASES
from mammo_ray.naming import stable_numbers
from mammo_ray.settings import Split

CELL_SHARES = {"train": 0.7, "validation": 0.2, "test": 0.1}


def chosen_method(samples: pd.DataFrame, settings: Split) -> str:
    """Patients whom the user has set apart for testing are not trained on unless the user says so."""
    if settings.method != "auto":
        return settings.method
    return "column" if "split" in samples and (samples["split"] == "test").any() else "kfold"


def split_folds(samples: pd.DataFrame, settings: Split, by: str = "patient") -> list[pd.Series]:
    """For each fold, each row's role. Rows with one value of `by` stay together; an unused row is left out."""
    method = chosen_method(samples, settings)
    if method == "kfold":
        quantiles = _quantiles(samples, by, settings.seed)
        return [_kfold(quantiles, fold, settings) for fold in range(settings.repeats or settings.folds)]
    if method == "column":
        return [_from_column(samples, settings)]
    return _leave_groups_out(samples, settings)


def hold_out_validation(samples: pd.DataFrame, settings: Split) -> pd.Series:
    validates = _quantiles(samples, "patient", settings.seed) < settings.validation
    return validates.map({True: "validation", False: "train"})


def group_values(samples: pd.DataFrame, column: str) -> list[str]:
    return sorted(samples[column].dropna().unique())


def split_cells(samples: pd.DataFrame, classes: Sequence[str], seed: int) -> pd.Series:
    """As near 7:2:1 within each line as whole wells or fields allow."""
    roles = {}
    for label, line in samples.groupby("label"):
        sizes = line["patient"].value_counts()
        if len(sizes) < len(CELL_SHARES):
            raise UserError(
                f"The cell line {classes[label]} has {len(sizes)} wells or fields. "
                "Training, validation and test need one each: add images from more."
            )
        order = np.lexsort([stable_numbers(sizes.index, seed), -sizes.to_numpy()])
        lacking = {role: share * len(line) for role, share in CELL_SHARES.items()}
        empty = list(CELL_SHARES)
        for left, (group, size) in zip(range(len(sizes), 0, -1), sizes.iloc[order].items(), strict=True):
            role = max(empty if left <= len(empty) else lacking, key=lacking.__getitem__)
            roles[group] = role
            lacking[role] -= size
            empty = [other for other in empty if other != role]
    return samples["patient"].map(roles)


def require_both_classes(rows: pd.DataFrame, roles: Sequence[str], where: str) -> None:
    for role in roles:
        for label, name in enumerate(("benign", "malignant")):
            if not (rows["label"][rows["role"] == role] == label).any():
                patients = rows["patient"][rows["label"] == label].nunique()
                raise UserError(
                    f"Too few {name} patients ({patients}): {where} would have none in its {role} set. "
                    "Add patients, lower split.folds or raise split.validation."
                )


def require_enough_to_calibrate(rows: pd.DataFrame, where: str) -> None:
    labels = rows["label"][rows["role"] == "validation"]
    if (fewest := min((labels == 0).sum(), (labels == 1).sum())) < MIN_CASES:
        raise UserError(
            f"Calibration needs {MIN_CASES} cases of each class, and {where} would have {fewest}. Add patients."
        )


def _quantiles(samples: pd.DataFrame, by: str, seed: int) -> pd.Series:
    """A place in 0..1 for each row's group. Every class of every dataset is spread evenly along that line."""
    groups = samples.groupby(by).agg(dataset=("fingerprint", "min"), label=("label", "max"))
    groups["lot"] = stable_numbers(groups.index, seed)
    strata = groups.groupby(["dataset", "label"])["lot"]
    return samples[by].map((strata.rank(method="first") - 0.5) / strata.transform("size"))


def _kfold(quantiles: pd.Series, fold: int, settings: Split) -> pd.Series:
    # Validation follows the test part round the circle, so short validation sets are disjoint too.
    parts = quantiles * settings.folds
    validates = (parts - fold - 1) % settings.folds < settings.validation * (settings.folds - 1)
    roles = np.select([parts // 1 == fold, validates], ["test", "validation"], "train")
    return pd.Series(roles, index=quantiles.index)


def _from_column(samples: pd.DataFrame, settings: Split) -> pd.Series:
    roles = samples["split"].copy()
    if roles.isna().any():
        raise UserError(
            f"The data's `split` column is followed, but {roles.isna().sum()} rows have no value in it "
            f"(such as {samples['sample_id'][roles.isna()].iloc[0]}). Fill it in, or --set split.method=kfold "
            "to cross-validate over all patients."
        )
    sides = roles.groupby(samples["patient"]).nunique()
    if (sides > 1).any():
        raise UserError(
            f"The `split` column puts {(sides > 1).sum()} patients on two sides (such as {sides.idxmax()}). "
            "Give all rows of a patient one value."
        )
    if not (roles == "test").any():
        raise UserError("split.method is column, but no row's `split` is test. Mark some, or use kfold.")
    if not (roles == "validation").any():
        roles.update(hold_out_validation(samples[roles == "train"], settings))
    return roles


def _leave_groups_out(samples: pd.DataFrame, settings: Split) -> list[pd.Series]:
    column = str(settings.group_by)
    if column not in samples or len(values := group_values(samples, column)) < 2:
        raise UserError(f"split.group_by is {column!r}, which must be a column with at least two values.")
    folds = []
    for value in values:
        tested = samples[column] == value
        # A patient seen at two sites is tested at each, and then trains at neither.
        others = samples[~samples["patient"].isin(samples["patient"][tested])]
        folds.append(
            pd.concat([pd.Series("test", samples.index[tested]), hold_out_validation(others, settings)])
        )
    return folds
