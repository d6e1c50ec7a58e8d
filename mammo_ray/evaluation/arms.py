"""Everything that is measured of one arm."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mammo_ray.evaluation.bootstrap import Bootstrap
from mammo_ray.evaluation.cases import Level, at_level, count_cases, ensemble_of_folds, own_level
from mammo_ray.evaluation.comparisons import beats_chance
from mammo_ray.evaluation.metrics import CORE_METRICS, MIN_CASES, calibration_bin

_OUTCOMES = ("true_benign", "false_malignant", "false_benign", "true_malignant")


def describe_arm(
    rows: pd.DataFrame, samples: pd.DataFrame, subgroups: Mapping[str, pd.Series], bootstrap: Bootstrap
) -> dict[str, Any]:
    """`rows` are the arm's predictions in every role. The headline metrics are those of its test rows."""
    test, validation = rows[rows["role"] == "test"], rows[rows["role"] == "validation"]
    level = own_level(rows)
    by_level = _by_level(test, bootstrap)
    headline = by_level[level]
    by_dataset = {
        name: headline if len(part) == len(test) else _measure(part, level, bootstrap)
        for name, part in test.groupby("dataset")
    }
    return headline | {
        "level": level,
        "beats_chance": beats_chance(headline["auc"]),
        "leak": _leak(test, samples),
        "by_level": by_level,
        "by_dataset": by_dataset,
        "subgroups": {name: _by_group(test, groups, bootstrap) for name, groups in subgroups.items()},
        "external": {
            name: _external(part, bootstrap)
            for name, part in rows[rows["role"] == "external"].groupby("dataset")
        },
        "roc": bootstrap.roc(test),
        "confusion": _confusion(test),
        "calibration": {
            "bins": _reliability(test),
            "validation_prevalence": float(validation["label"].mean()) if len(validation) else None,
            "fits": [
                {
                    "seed": int(fit.seed),
                    "fold": int(fit.fold),
                    "calibrated": bool(fit.calibrated),
                    "threshold": float(fit.threshold),
                    "lesion_threshold": float(fit.lesion_threshold),
                }
                for fit in test.drop_duplicates(["seed", "fold"]).itertuples()
            ],
        },
    }


def find_problems(rows: pd.DataFrame) -> list[str]:
    """What the arm's test scores themselves show to be wrong."""
    test = rows[rows["role"] == "test"]
    if test.empty:
        return ["no test predictions, so no figures"]
    problems = []
    several_seeds = test["seed"].nunique() > 1
    for (seed, fold), fit in test.groupby(["seed", "fold"]):
        if fit["label"].nunique() == 1:
            only = "malignant" if fit["label"].iloc[0] == 1 else "benign"
            problems.append(f"fold {fold} has only {only} test cases, so it has no AUC")
        if len(fit) > 1 and fit["score"].nunique() == 1:
            which = f"fold {fold} with seed {seed}" if several_seeds else f"fold {fold}"
            problems.append(f"{which} gives every sample one score")
    if 0 < count_cases(test, own_level(test))["patients_in_smaller_class"] < MIN_CASES:
        problems.append(f"fewer than {MIN_CASES} test patients in one class, so the intervals are unreliable")
    return problems


def _measure(cases: pd.DataFrame, level: Level, bootstrap: Bootstrap) -> dict[str, Any]:
    metrics = {name: estimate.summary() for name, estimate in bootstrap.estimate(cases).items()}
    return metrics | {"counts": count_cases(cases, level)}


def _by_level(rows: pd.DataFrame, bootstrap: Bootstrap) -> dict[Level, dict[str, Any]]:
    # A leak arm's views and copies lie in different folds, so they cannot be joined.
    joinable = own_level(rows) == "view" and not rows["copy"].any()
    levels: list[Level] = ["view", "lesion", "image"] if joinable else [own_level(rows)]
    return {level: _measure(at_level(rows, level), level, bootstrap) for level in levels}


def _external(rows: pd.DataFrame, bootstrap: Bootstrap) -> dict[str, Any]:
    level, ensemble = own_level(rows), ensemble_of_folds(rows)
    by_level = _by_level(rows, bootstrap)
    return by_level[level] | {
        "by_level": by_level,
        "ensemble": bootstrap.pooled(ensemble),
        "ensemble_by_level": {
            other: bootstrap.pooled(at_level(ensemble, other), core_only=True) for other in by_level
        },
        "roc": bootstrap.roc(rows),
    }


def _by_group(test: pd.DataFrame, groups: pd.Series, bootstrap: Bootstrap) -> dict[str, Any]:
    """Folds are pooled, since one fold's share of a subgroup is often too small for an AUC."""
    figures = {}
    for value, cases in test.groupby(groups.array[test["sample"].to_numpy()], observed=True):
        counts = count_cases(cases, own_level(test))
        enough = counts["patients_in_smaller_class"] >= MIN_CASES
        metrics = bootstrap.pooled(cases, core_only=True) if enough else dict.fromkeys(CORE_METRICS)
        figures[str(value)] = {**metrics, "counts": counts}
    return figures


def _leak(test: pd.DataFrame, samples: pd.DataFrame) -> dict[str, Any] | None:
    if not test["copy"].any() and (test["scheme"] == "patient").all():
        return None
    true_labels = samples["label"].to_numpy()[test["sample"].to_numpy()]
    scheme = str(test["scheme"].iloc[0])
    return {
        "split_by": scheme,
        "leaks": scheme != "patient",
        "shuffled_labels": bool((true_labels != test["label"].to_numpy()).any()),
    }


def _confusion(test: pd.DataFrame) -> dict[str, Any]:
    """Counts of cases in each fold and over all folds; with several seeds, their mean."""
    folds = []
    for fold, cases in test.groupby("fold"):
        outcomes = 2 * cases["label"].to_numpy(dtype=int) + (cases["score"] >= cases["threshold"]).to_numpy()
        counts = np.bincount(outcomes, minlength=4) / cases["seed"].nunique()
        folds.append({"fold": int(fold), **dict(zip(_OUTCOMES, counts.tolist(), strict=True))})
    return {"folds": folds, "pooled": {name: sum(fold[name] for fold in folds) for name in _OUTCOMES}}


def _reliability(test: pd.DataFrame) -> list[dict[str, float]]:
    seeds = test["seed"].nunique()
    return [
        {
            "score": float(part["score"].mean()),
            "malignant": float(part["label"].mean()),
            "cases": len(part) / seeds,
        }
        for _, part in test.groupby(calibration_bin(test["score"].to_numpy()))
    ]
