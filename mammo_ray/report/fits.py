"""The sections made from the fits' records: learning curves, training times and the worst misses."""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from mammo_ray.report import plots
from mammo_ray.report.blocks import Block, Cell, Exhibit, Figure, Gallery, Table, Text, count, extent, plain
from mammo_ray.report.contents import RunContents
from mammo_ray.report.wording import arm_label, duration, listed
from mammo_ray.studies.records import ArmSummary, FitRecord


def stage_fits(arm: ArmSummary) -> dict[tuple[str, int], dict[str, FitRecord]]:
    """The finished fits by stage and ensemble member, each once however many folds share it."""
    stages: dict[tuple[str, int], dict[str, FitRecord]] = {}
    for fit in sorted(arm.fits, key=lambda fit: fit.tested):
        if fit.record:
            stages.setdefault((fit.stage, fit.member), {})[fit.name] = fit.record
    return stages


def training_seconds(fits: Iterable[FitRecord]) -> float:
    return sum(epoch.seconds for fit in fits for epoch in fit.history)


def learning_curves(run: RunContents) -> list[Block]:
    # A stage that arms share is drawn once, under all their names.
    users: dict[frozenset[str], list[str]] = {}
    stages = {}
    for label, stage, fits in _stages(run):
        users.setdefault(frozenset(fits), []).append(label)
        stages[frozenset(fits)] = stage, [fit for fit in fits.values() if fit.history]
    panels = {
        f"learning-{number}": plots.learning_curves(f"{stage}: {listed(users[key])}", fits)
        for number, (key, (stage, fits)) in enumerate(stages.items(), start=1)
        if fits
    }
    caption = (
        "Learning curves of each stage, with a line for each fit. A dot marks the epoch whose weights were "
        "kept. Training figures are taken on augmented pictures while the weights change."
    )
    return [Figure(caption, panels)]


def training_times(run: RunContents) -> list[Block]:
    if run.record is None:
        return []
    rows: list[list[Cell]] = []
    for label, stage, named in _stages(run):
        fits = list(named.values())
        speeds = [epoch.images_per_second for fit in fits for epoch in fit.history]
        minutes = training_seconds(fits) / 60
        rows.append(
            [
                label,
                stage,
                count(len(fits)),
                extent([len(fit.history) for fit in fits]),
                extent([fit.steps for fit in fits]),
                plain(minutes / len(fits), ",.2f"),
                plain(minutes, ",.2f"),
                plain(fmean(speeds) if speeds else None, ",.0f"),
                listed(sorted({_machine(fit) for fit in fits})),
            ]
        )
    caption = (
        "Time in training epochs. A stage that arms share is listed under each, and fits may run side by "
        "side, so these do not add up to the run's time. The launch that finished it took "
        f"{duration(run.record.seconds)}."
    )
    headings = ["Arm", "Stage", "Fits", "Epochs", "Optimiser steps", "Minutes a fit", "Minutes in all"]
    chosen = [
        [arm_label(name, run.results), str(fit.seed), str(fit.fold), key, _setting(value)]
        for name, arm in run.record.arms.items()
        for fit in arm.fits
        for key, value in fit.chosen.items()
    ]
    return [
        Table("times", caption, [*headings, "Images a second", "Device"], rows, grouped=True),
        Table(
            "search",
            "Settings that the search chose in each fold, on that fold's validation patients.",
            ["Arm", "Seed", "Fold", "Setting", "Value"],
            chosen,
            grouped=True,
        ),
        _candidates(run.record.arms, run.results),
    ]


def _candidates(arms: dict[str, ArmSummary], results: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = [
        [
            arm_label(name, results),
            str(each.seed),
            str(each.fold),
            ", ".join(f"{key} {_setting(value)}" for key, value in each.settings.items()),
            count(each.epochs),
            plain(each.validation_auc, ".3f"),
            "chosen" if each.chosen else "",
        ]
        for name, arm in arms.items()
        for each in arm.candidates
    ]
    caption = "Every candidate of the search, with its validation AUC at the last rung that it reached."
    headings = ["Arm", "Seed", "Fold", "Settings", "Epochs", "Validation AUC", "Outcome"]
    return Table("candidates", caption, headings, rows, grouped=True)


def worst_misses(run: RunContents) -> list[Block]:
    if run.record is None or not run.record.misses:
        return []
    mixed = run.samples["dataset"].nunique() > 1
    exhibits: dict[str, list[Exhibit]] = {}
    for miss in run.record.misses:
        pictures = [
            run.pictures[name] for name in (miss.picture, miss.explanation) if name and name in run.pictures
        ]
        caption = f"{'Malignant' if miss.label else 'Benign'}, scored {miss.score:.3f}"
        sample = f"{miss.dataset}: {miss.sample_id}" if mixed else miss.sample_id
        exhibits.setdefault(miss.arm, []).append(Exhibit(pictures, caption, sample))
    introduction = "The misclassified test cases whose scores lay farthest from the truth."
    if any(miss.explanation for miss in run.record.misses):
        introduction += " Beside a picture is a map of where the network's evidence lay."
    return [
        Text([introduction]),
        *(Gallery(arm_label(arm, run.results), shown) for arm, shown in exhibits.items()),
    ]


def _stages(run: RunContents) -> list[tuple[str, str, dict[str, FitRecord]]]:
    found = []
    for name, arm in run.record.arms.items() if run.record else ():
        stages = stage_fits(arm)
        for (stage, member), fits in stages.items():
            members = sum(other == stage for other, _ in stages)
            found.append(
                (arm_label(name, run.results), f"{stage}, member {member}" if members > 1 else stage, fits)
            )
    return found


def _machine(fit: FitRecord) -> str:
    return f"{fit.device}, {fit.precision}" + (f", {fit.workers} workers" if fit.workers > 1 else "")


def _setting(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
