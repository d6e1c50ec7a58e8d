"""The model card: what a model learned from, how it was tested, and where it should not be trusted."""

import re

from mammo_ray.inference.record import ModelRecord
from mammo_ray.settings import Input
from mammo_ray.studies.cohort import Cohort


def model_card(record: ModelRecord, cohort: Cohort) -> str:
    unit = "a marked lesion" if record.unit == "roi" else "a whole breast"
    sections = {
        "Data": _data(cohort),
        "Split": [
            _split(cohort),
            f"This model holds fold {', '.join(str(each.fold) for each in record.folds)}.",
        ],
        "Networks": [
            f"{_text(saved.stage.network.backbone)}, {saved.stage.training.epochs} epochs at most, scored over "
            f"{saved.stage.test_views} flips and turns. {describe_preparation(saved.stage.input)}"
            for saved in record.folds[0].networks
        ],
        "Test figures": _figures(record),
        "Decision": _decision(record),
        "Limits": _limits(record),
    }
    lines = [f"# {_text(record.arm)}", "", f"Gives the probability that the mass in {unit} is malignant."]
    lines += ["Research software, not a medical device: do not use it in the care of patients."]
    for title, items in sections.items():
        lines += ["", f"## {title}", "", *(f"- {item}" for item in items)]
    return "\n".join(lines) + "\n"


def describe_preparation(settings: Input) -> str:
    margin = settings.prepared_shape[0] / settings.shape[0]
    if settings.unit != "roi":
        region = "the crop around the breast"
    elif settings.window_mm:
        region = f"a square of {settings.window_mm * margin:.4g} mm on the centre of the lesion's box"
    else:
        region = f"a square on the centre of the lesion's box, {settings.context * margin:.4g} times its longer side"
    steps = [f"With square pixels and dense tissue bright, take {region}"]
    if settings.unit == "roi":
        steps.append("fill with zero past the image's edge")
    if settings.window_pixels:
        steps.append(f"resample to {round(settings.window_pixels * margin)} pixels")
    height, width = settings.prepared_shape
    in_proportion = isinstance(settings.size, tuple)
    if in_proportion:
        steps.append(f"resize in proportion to fit {height} rows and {width} columns")
        steps.append("mirror it if its right half is the brighter")
    else:
        steps.append(f"resize to {height} x {width}")
    if settings.clahe_clip:
        steps.append(f"apply 8-bit CLAHE (clip {settings.clahe_clip:g}, {settings.clahe_tiles} tiles a side)")
    if in_proportion:
        steps.append("pad with zero on the right and equally above and below")
    return ", ".join(steps) + ", and scale to 0..1."


def _data(cohort: Cohort) -> list[str]:
    return [
        f"{_text(name)}, as {_text(cohort.given_as[name])}: {len(data.samples):,} samples from "
        f"{data.samples['patient_id'].nunique():,} {'wells or fields' if data.card.kind == 'cells' else 'patients'}. "
        + " ".join(map(_text, data.card.notes))
        for name, data in cohort.datasets.items()
    ]


def _split(cohort: Cohort) -> str:
    split = cohort.study.split
    how = {
        "kfold": f"into {split.folds} stratified parts, of which {cohort.fold_count} served as test sets",
        "column": "as the data's own split column says",
        "group": f"leaving out one {_text(str(split.group_by))} at a time",
    }
    return f"Patients were divided {how[split.method]}. No patient was on two sides of a fold."


def _figures(record: ModelRecord) -> list[str]:
    lines = [
        "Means over all the run's folds, each tested on its own patients; 95% intervals resample patients."
    ]
    for name, figure in record.metrics.items():
        if figure["mean"] is not None:
            interval = "" if figure.get("low") is None else f" ({figure['low']:.3f} to {figure['high']:.3f})"
            lines.append(f"{name.replace('_', ' ')}: {figure['mean']:.3f}{interval}")
    return lines


def _decision(record: ModelRecord) -> list[str]:
    lines = [
        f"Malignant from {record.threshold:.3f} for one view, and {record.lesion_threshold:.3f} for a lesion."
    ]
    for fold in record.folds:
        lines.append(
            f"Fold {fold.fold} is calibrated on validation patients, {fold.calibration.prevalence:.0%} malignant."
            if fold.calibration.fitted
            else f"Fold {fold.fold} is not calibrated: its validation cases were too few or not ranked above chance."
        )
    return lines


def _limits(record: ModelRecord) -> list[str]:
    domain = record.domain
    lines = (
        ["It was trained on generated phantoms and says nothing of real breasts."] if record.phantom else []
    )
    lines.append(
        "It classifies masses that someone has found. It does not detect them, nor judge calcifications."
    )
    lines.append("Probabilities and thresholds assume the validation prevalence. Recalibrate for another.")
    if record.supplied_weights:
        lines.append("It started from weights that its author supplied. Which patients those saw is unknown.")
    if record.plugins:
        lines.append(
            f"It needs the plug-in {_text(', '.join(record.plugins.values()))}, which you must supply."
        )
    if len(record.folds) > 1:
        lines.append("The ensemble itself has no test patients in this run; test it on new ones.")
    lines.append(f"Vendors seen: {_text(', '.join(domain.vendors)) or 'none named'}.")
    if domain.spacing_mm:
        lines.append(f"Pixel spacing seen: {domain.spacing_mm[0]:.3g} to {domain.spacing_mm[1]:.3g} mm.")
    return lines


def _text(users: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&])", r"\\\1", " ".join(users.split()))
