"""Differences in AUC between two arms, or between an arm and the reference column, on the same patients."""

from typing import Any

import numpy as np
import pandas as pd

from mammo_ray.evaluation.bootstrap import ALPHA, Bootstrap, interval
from mammo_ray.evaluation.cases import Level, at_level, count_cases, in_both, own_level
from mammo_ray.evaluation.metrics import MIN_CASES
from mammo_ray.evaluation.significance import bootstrap_p, holm, paired_t_test

Comparison = dict[str, Any]


def compare_arms(first: pd.DataFrame, second: pd.DataFrame, bootstrap: Bootstrap) -> Comparison:
    """The first arm minus the second. Arms split in different ways share patients but not folds."""
    level = own_level(first) if own_level(first) == own_level(second) else "image"
    same_folds = set(first["scheme"]) == set(second["scheme"]) and first["copy"].any() == second["copy"].any()
    over_folds = same_folds and bool((first["role"] == "test").all())
    cases = at_level(first, level), at_level(second, level)
    if same_folds:
        cases = in_both(*cases, level)
    return {"paired_by": "sample" if same_folds else "patient"} | _compare(
        *cases, level, bootstrap, over_folds
    )


def compare_with_reference(rows: pd.DataFrame, ranks: np.ndarray, bootstrap: Bootstrap) -> Comparison:
    """The arm minus the reference, on the cases that the reference ranks."""
    level, ranked = own_level(rows), np.isfinite(ranks)
    reference = rows[ranked].assign(score=ranks[ranked])
    return _compare(rows[ranked], reference, level, bootstrap, over_folds=False) | {
        "paired_by": "sample",
        "unranked_cases": count_cases(rows[~ranked], level)["cases"],
        "roc": bootstrap.roc(reference),
    }


def conclude(family: list[Comparison]) -> list[Comparison]:
    """Adds Holm's correction over one family of comparisons, and what each then shows."""
    for comparison, corrected in zip(family, holm([member["p"] for member in family]), strict=True):
        comparison["p_holm"] = corrected
        comparison["verdict"] = _verdict(comparison)
    return family


def beats_chance(auc: dict[str, Any]) -> bool:
    return auc["low"] is not None and auc["low"] > 0.5


def _compare(
    first: pd.DataFrame, second: pd.DataFrame, level: Level, bootstrap: Bootstrap, over_folds: bool
) -> Comparison:
    ours, theirs = bootstrap.estimate(first, core_only=True), bootstrap.estimate(second, core_only=True)
    differences = ours["auc"].draws - theirs["auc"].draws
    return {
        "metric": "auc",
        "level": level,
        "counts": count_cases(first, level),
        "first_auc": interval(ours["auc"].draws),
        "second_auc": interval(theirs["auc"].draws),
        "difference": interval(differences),
        "p": bootstrap_p(differences[1:]) if np.isfinite(differences[0]) else None,
        # No draw crossed zero, so the true p-value may be smaller than these draws can show.
        "p_is_bound": bool((differences > 0).any() != (differences < 0).any() and (differences != 0).all()),
        "t_test": {
            name: paired_t_test(ours[name].folds, theirs[name].folds) if over_folds else None
            for name in ("auc", "accuracy")
        },
    }


def _verdict(comparison: Comparison) -> str:
    difference = comparison["difference"]
    if difference["low"] is None:
        return "unavailable"
    if comparison["counts"]["patients_in_smaller_class"] < MIN_CASES:
        return "too_few_patients"
    if not beats_chance(comparison["first_auc"]) and not beats_chance(comparison["second_auc"]):
        return "neither_beats_chance"
    if difference["low"] <= 0 <= difference["high"]:
        return "no_evidence"
    if comparison["p_holm"] >= ALPHA:
        return "not_after_correction"
    return "higher" if difference["mean"] > 0 else "lower"
