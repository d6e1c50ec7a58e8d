"""The methods section, written from the resolved settings and from what the fits recorded."""

from typing import Any

from mammo_ray.evaluation.metrics import MIN_CASES
from mammo_ray.report.blocks import Block, Text
from mammo_ray.report.contents import RunContents
from mammo_ray.report.fits import stage_fits
from mammo_ray.report.recipe import arm_sentences, stage_sentences
from mammo_ray.report.wording import counted, listed, quoted_arm, value_range
from mammo_ray.settings import Arm, Evaluation, Study
from mammo_ray.studies.records import RunRecord


def methods(run: RunContents) -> list[Block]:
    if run.study is None or run.record is None:
        opening = "A saved model scored these cases with its own preparation, calibration and thresholds."
        return [Text([f"{opening} {_statistics(run.results)}"])]
    paragraphs = [
        f"{_data(run, run.record)} {_split(run.study)}",
        *_arms(run, run.study, run.record),
        _decisions(run.study.evaluation, run.results),
        f"{_statistics(run.results)} The study ran with mammo-ray {run.record.version}.",
    ]
    return [Text(paragraphs)]


def _data(run: RunContents, record: RunRecord) -> str:
    sentences = []
    external = [dataset.name for dataset in record.datasets if dataset.given_as == "external"]
    is_external = run.samples["dataset"].isin(external)
    for part, opening in ((~is_external, "The study used"), (is_external, "Every fold was also tested on")):
        rows = run.samples[part]
        if len(rows):
            images = counted(len(rows.drop_duplicates(["dataset", "image_id"])), "image")
            patients = counted(rows["patient"].nunique(), "patient")
            sentences.append(
                f"{opening} {images} of {patients} from {listed(list(rows['dataset'].unique()))}."
            )
    for dataset in record.datasets:
        if dataset.card.get("phantom"):
            sentences.append(f"The pictures of {dataset.name} are synthetic phantoms.")
        if columns := dataset.card.get("label_from"):
            sentences.append(f"The labels of {dataset.name} were made from {listed(list(columns))}.")
    return " ".join(sentences)


def _split(study: Study) -> str:
    split = study.split
    tested = "each" if split.repeats in (None, split.folds) else f"each of {split.repeats}"
    sentence = {
        "kfold": f"Patients were divided into {split.folds} stratified parts (seed {split.seed}), and "
        f"{tested} was the test set of one fold.",
        "column": "The data's own split column set the test patients apart.",
        "group": f"The patients of each {split.group_by} were the test set of one fold.",
    }[split.method]
    if study.only_calibrates:
        sentence += " All other patients served for validation, and none for training."
    else:
        sentence += f" Of the other patients, {split.validation:.0%} were kept for validation"
        sentence += " unless that column named some." if split.method == "column" else "."
    if study.max_folds:
        sentence += f" The run was limited to {counted(study.max_folds, 'fold')}."
    if any(arm.leak and arm.leak.split_by != "patient" for arm in study.arms.values()):
        sentence += " The arms marked as leaking divided images or copies in this way, in place of patients."
    else:
        sentence += " All arms shared these folds, and augmentation came after the split."
    seeds = f"{study.seeds} seeds, from {study.seed}" if study.seeds > 1 else f"one seed ({study.seed})"
    return f"{sentence} Each fit was trained with {seeds}."


def _arms(run: RunContents, study: Study, record: RunRecord) -> list[str]:
    """Each stage in full where it first appears; after that, only what differs."""
    first_told: dict[str, tuple[str, dict[str, str]]] = {}
    paragraphs = []
    for name, arm in study.arms.items():
        fits = stage_fits(record.arms[name]) if name in record.arms else {}
        label, stages = quoted_arm(name, run.results), [stage.name for stage in arm.stages]
        chain = f"in {len(stages)} stages: {', then '.join(stages)}" if len(stages) > 1 else "in one stage"
        sentences = [f"The arm {label} was trained {chain}."]
        for index, stage in enumerate(arm.stages):
            aspects = stage_sentences(stage, _start(arm, index, study))
            if index < len(arm.stages) - 1:
                del aspects["scoring"]
            teller, told = first_told.setdefault(stage.name, (name, aspects))
            if teller == name:
                first, *rest = aspects.values()
                sentences += [f"In the {stage.name} stage, {first[0].lower()}{first[1:]}", *rest]
            else:
                changed = [aspect for aspect, sentence in aspects.items() if sentence != told.get(aspect)]
                exception = f", except for the {listed(changed)}" if changed else ""
                sentences.append(
                    f"Its {stage.name} stage was that of {quoted_arm(teller, run.results)}{exception}."
                )
                sentences += [aspects[aspect] for aspect in changed]
            steps = [
                fit.steps for (own, _), named in fits.items() if own == stage.name for fit in named.values()
            ]
            if steps:
                sentences.append(f"A fit took {value_range(steps)} optimiser steps.")
        paragraphs.append(" ".join([*sentences, *arm_sentences(arm)]))
    return paragraphs


def _start(arm: Arm, index: int, study: Study) -> str:
    if index:
        return f"from the backbone of the {arm.stages[index - 1].name} stage"
    if study.start_from:
        return "from a saved model"
    if arm.stages[0].network.weights:
        return "from weights that the user supplied, whose patients are unknown"
    return "from its pretrained weights" if arm.stages[0].network.pretrained else "from random weights"


def _decisions(settings: Evaluation, results: dict[str, Any]) -> str:
    fits = [fit["calibrated"] for arm in results["arms"].values() for fit in arm["calibration"]["fits"]]
    sentence = "Each fold's scores were calibrated by Platt's method on its validation patients"
    if not all(fits):
        sentence += f", except in {fits.count(False)} of {len(fits)} fits, where those did not support it"
    if not isinstance(settings.threshold, str):
        return f"{sentence}. A score of {settings.threshold:g} or more was called malignant."
    rule = "maximise Youden's index"
    if settings.threshold == "sensitivity":
        rule = f"reach a sensitivity of {settings.target_sensitivity:.0%}"
    return (
        f"{sentence}. Thresholds were chosen on the same patients to {rule}, or set to 0.5 with fewer than "
        f"{MIN_CASES} cases of a class."
    )


def _statistics(results: dict[str, Any]) -> str:
    sentences = ["Malignant is the positive class, and the AUC is computed from scores."]
    if len(results["folds"]) > 1:
        sentences.append("Each metric was computed in each fold and averaged over folds.")
    if not results["resamples"]:
        return " ".join(sentences)
    sentences.append(
        f"Intervals are 95% percentile intervals from {results['resamples']:,} resamples of patients"
    )
    if results["conditional_on_fits"]:
        sentences[-1] += ", and are conditional on these fits."
    else:
        sentences[-1] += " and of training seeds."
    if results["comparisons"]:
        sentences.append(
            "Arms were compared by their difference in AUC on the same resamples, with Holm's correction "
            f"over {counted(len(results['comparisons']), 'planned comparison')}."
        )
    if len({arm["level"] for arm in results["arms"].values() if arm["counts"]["cases"]}) > 1:
        sentences.append(
            "Lesion arms met whole-image arms on images, an image taking its highest lesion score."
        )
    return " ".join(sentences)
