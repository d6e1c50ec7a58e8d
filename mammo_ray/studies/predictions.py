"""From the fits' outputs to each arm's calibrated scores, fold by fold."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import pandas as pd
import torch

from mammo_ray.evaluation.calibration import Calibration, choose_threshold, fit_calibration
from mammo_ray.studies.plan import Fit, Member
from mammo_ray.studies.records import ArmSummary, Candidate, FitSummary
from mammo_ray.studies.state import StudyState

COLUMNS = [
    *("arm", "seed", "fold", "role", "dataset", "unit", "sample_id", "image_id", "lesion_id", "patient_id"),
    *("patient", "label", "score", "threshold", "lesion_threshold", "calibrated", "scheme"),
]


@dataclass(frozen=True)
class ScoredFold:
    """An arm's members in one fold with one seed, and what their validation patients decided."""

    arm: str
    seed: int
    fold: int
    fits: tuple[Fit, ...]
    calibration: Calibration
    threshold: float
    lesion_threshold: float
    rows: pd.DataFrame


def chosen_fit(state: StudyState, member: Member) -> Fit:
    return state.survivors(member)[0][0]


def score_folds(state: StudyState) -> tuple[list[ScoredFold], dict[str, list[str]]]:
    """The folds that have scores, and for each arm what went wrong in the others."""
    folds: list[ScoredFold] = []
    problems: dict[str, list[str]] = {arm: [] for arm in state.plan.study.arms}
    for (arm, seed, fold), group in groupby(state.plan.members, lambda m: (m.arm, m.seed, m.fold)):
        members = list(group)
        fits = tuple(chosen_fit(state, member) for member in members)
        where = f"fold {fold}" + (f" with seed {seed}" if state.plan.study.seeds > 1 else "")
        if not all(map(state.settled, members)):
            problems[arm].append(f"{where} is missing")
            continue
        outputs = [] if any(map(state.diverged, fits)) else [state.store.outputs(fit) for fit in fits]
        if not outputs or not all(np.isfinite(each).all() for each in outputs):
            problems[arm].append(f"{where} diverged")
            continue
        pairs = zip(fits, outputs, strict=True)
        log_odds = np.mean(
            [fit.task().log_odds(torch.from_numpy(each)).numpy() for fit, each in pairs], axis=0
        )
        folds.append(_calibrated(state, arm, seed, fold, fits, log_odds))
    return folds, problems


def predictions_table(folds: list[ScoredFold]) -> pd.DataFrame:
    if not folds:
        return pd.DataFrame(columns=COLUMNS)
    table = pd.concat([fold.rows[COLUMNS] for fold in folds], ignore_index=True)
    if table[table["role"] == "test"].duplicated(["arm", "seed", "dataset", "sample_id"]).any():
        raise RuntimeError("A sample was tested in two folds.")
    return table


def summarise_arms(state: StudyState) -> dict[str, ArmSummary]:
    return {
        name: ArmSummary(
            unit=arm.stages[-1].input.unit,
            scheme=arm.leak.split_by if arm.leak else "patient",
            shuffled_labels=bool(arm.leak and arm.leak.shuffle_labels),
            fits=list({fit.name: fit for fit in _fit_summaries(state, name)}.values()),
            candidates=list(_candidates(state, name)),
        )
        for name, arm in state.plan.study.arms.items()
    }


def cell_stage_notes(state: StudyState) -> Iterator[str]:
    for fit in state.plan.fits.values():
        if fit.stage.input.unit == "cell" and state.done(fit) and not state.diverged(fit):
            rows = fit.partition.scored
            right = (state.store.outputs(fit).argmax(1) == rows["label"])[rows["role"] == "test"]
            yield f"{fit.label} named the line of {right.mean():.0%} of its {len(right)} test patches."


def _calibrated(
    state: StudyState, arm: str, seed: int, fold: int, fits: tuple[Fit, ...], log_odds: np.ndarray
) -> ScoredFold:
    study = state.plan.study
    rows = fits[0].partition.scored
    validates = (rows["role"] == "validation").to_numpy()
    bias = float(np.mean([fit.task().log_odds_bias for fit in fits]))
    calibration = fit_calibration(log_odds[validates], rows["label"].to_numpy()[validates], bias)
    rows = rows.assign(score=calibration.apply(log_odds))
    views = rows[validates]
    lesions = views.groupby(["dataset", "lesion_id"]).agg({"score": "mean", "label": "max"})
    threshold, lesion_threshold = (
        choose_threshold(cases["score"].to_numpy(), cases["label"].to_numpy(), study.evaluation)
        for cases in (views, lesions)
    )
    leak = study.arms[arm].leak
    rows = rows.assign(
        arm=arm, seed=seed, fold=fold, unit=fits[0].stage.input.unit, calibrated=calibration.fitted
    )
    rows = rows.assign(threshold=threshold, lesion_threshold=lesion_threshold)
    rows["scheme"] = leak.split_by if leak else "patient"
    return ScoredFold(arm, seed, fold, fits, calibration, threshold, lesion_threshold, rows)


def _fit_summaries(state: StudyState, arm: str) -> Iterator[FitSummary]:
    for member in (member for member in state.plan.members if member.arm == arm):
        last = chosen_fit(state, member)
        for fit in (*last.ancestors, last):
            yield FitSummary(
                name=fit.name,
                stage=fit.stage.name,
                member=member.index if fit is last else 0,
                seed=fit.seed,
                fold=fit.fold,
                tested=fit is last,
                chosen=fit.chosen,
                record=state.record(fit),
            )


def _candidates(state: StudyState, arm: str) -> Iterator[Candidate]:
    for member in (member for member in state.plan.members if member.arm == arm and member.rungs):
        survivors, next_rung = state.survivors(member)
        for fit in member.candidates:
            reached = [(epoch, rung) for epoch, _ in member.rungs if (rung := state.rung(fit, epoch))]
            yield Candidate(
                name=fit.name,
                member=member.index,
                seed=member.seed,
                fold=member.fold,
                settings=fit.chosen,
                epochs=reached[-1][0] if reached else 0,
                validation_auc=reached[-1][1].validation_auc if reached else None,
                chosen=next_rung is None and fit in survivors,
            )
