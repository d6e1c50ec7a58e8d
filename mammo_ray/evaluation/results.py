"""From a run's predictions to its `results.json`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mammo_ray.errors import UserError
from mammo_ray.evaluation.arms import describe_arm, find_problems
from mammo_ray.evaluation.bootstrap import Bootstrap
from mammo_ray.evaluation.cases import link_samples, own_level
from mammo_ray.evaluation.columns import reference_ranks, require_column, subgroup_columns
from mammo_ray.evaluation.comparisons import Comparison, compare_arms, compare_with_reference, conclude
from mammo_ray.settings import Evaluation

FORMAT = 1
_COLUMNS = {
    **dict.fromkeys(["arm", "role", "dataset", "unit", "scheme"], "str"),
    **dict.fromkeys(["sample_id", "image_id", "lesion_id", "patient"], "str"),
    **dict.fromkeys(["seed", "fold", "label"], "int64"),
    **dict.fromkeys(["score", "threshold", "lesion_threshold"], "float64"),
    "calibrated": "bool",
}


def check_evaluation(settings: Evaluation, samples: pd.DataFrame, label_from: list[str]) -> None:
    """Refuse, before any training, what could not be measured after it."""
    for column in settings.subgroups or ():
        require_column(samples, column, "subgroups")
    if settings.reference is None:
        return
    require_column(samples, settings.reference, "reference")
    if settings.reference in label_from:
        raise UserError(
            f"evaluation.reference is {settings.reference!r}, but the labels were made from it, so it "
            "would be right by definition. Remove the setting, or use data labelled by pathology."
        )
    if reference_ranks(samples, settings.reference).nunique() < 2:
        raise UserError(
            f"evaluation.reference is {settings.reference!r}, which has fewer than two ranked values and so "
            "orders nothing. Name another column, or remove the setting."
        )


def compute_results(
    predictions: pd.DataFrame, samples: pd.DataFrame, settings: Evaluation, problems: Mapping[str, list[str]]
) -> dict[str, Any]:
    """Every figure of a run: JSON-safe, free of ids, and the same for the same predictions in any row order.

    `problems` holds what is already known to be wrong with each arm, such as "fold 2 diverged".
    """
    samples = samples.reset_index(drop=True)
    rows = predictions.reindex(columns=list(_COLUMNS)).astype(_COLUMNS)
    names = list(dict.fromkeys([*rows["arm"].unique(), *problems]))
    rows = link_samples(
        rows.sort_values(["seed", "fold", "dataset", "sample_id"], ignore_index=True), samples
    )
    bootstrap = Bootstrap(rows[rows["role"] != "validation"], settings.resamples)
    test = rows[rows["role"] == "test"]
    subgroups = subgroup_columns(samples[samples["dataset"].isin(test["dataset"].unique())], settings)
    subgroups = {name: groups.reindex(samples.index) for name, groups in subgroups.items()}
    arms = {}
    for name in names:
        own = rows[rows["arm"] == name]
        arms[name] = describe_arm(own, samples, subgroups, bootstrap)
        arms[name]["problems"] = list(dict.fromkeys([*problems.get(name, []), *find_problems(own)]))
    external = rows[rows["role"] == "external"].groupby("dataset")
    return {
        "format": FORMAT,
        "folds": bootstrap.folds,
        "seeds": bootstrap.seeds,
        "resamples": settings.resamples,
        "conditional_on_fits": len(bootstrap.seeds) < 2,
        "arms": arms,
        "comparisons": _compare_pairs(test, list(settings.comparisons), bootstrap),
        "external_comparisons": {
            name: _compare_pairs(part, list(settings.comparisons), bootstrap) for name, part in external
        },
        "inflation": _compare_pairs(test, _leaky_and_sound(arms), bootstrap),
        "reference": _against_reference(test, arms, samples, settings.reference, bootstrap),
    }


def _compare_pairs(
    rows: pd.DataFrame, pairs: list[tuple[str, str]], bootstrap: Bootstrap
) -> list[Comparison]:
    return conclude(
        [
            {"first": first, "second": second}
            | compare_arms(rows[rows["arm"] == first], rows[rows["arm"] == second], bootstrap)
            for first, second in pairs
        ]
    )


def _leaky_and_sound(arms: dict[str, Any]) -> list[tuple[str, str]]:
    """Each leaky arm with its control: the arm split by patient whose labels are equally true or shuffled."""
    leaks = {name: arm["leak"] for name, arm in arms.items() if arm["leak"]}
    controls = {leak["shuffled_labels"]: name for name, leak in leaks.items() if not leak["leaks"]}
    return [
        (name, controls[leak["shuffled_labels"]])
        for name, leak in leaks.items()
        if leak["leaks"] and leak["shuffled_labels"] in controls
    ]


def _against_reference(
    test: pd.DataFrame, arms: dict[str, Any], samples: pd.DataFrame, column: str | None, bootstrap: Bootstrap
) -> dict[str, Any] | None:
    if column is None or column not in samples:
        return None
    ranks = reference_ranks(samples, column)
    highest_on_image = ranks.groupby([samples["dataset"], samples["image_id"]]).transform("max")
    family = []
    for name, arm in arms.items():
        rows = test[test["arm"] == name]
        if not arm["leak"]:
            own = np.asarray(ranks if own_level(rows) == "view" else highest_on_image)[
                rows["sample"].to_numpy()
            ]
            family.append({"first": name, "second": column} | compare_with_reference(rows, own, bootstrap))
    return {"column": column, "comparisons": conclude(family)}
