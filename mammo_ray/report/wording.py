"""Figures and verdicts in words, the same on the page and in the terminal."""

from collections.abc import Sequence
from typing import Any

from mammo_ray.evaluation.metrics import MIN_CASES

NO_FIGURE = "n/a"
METRIC_NAMES = {
    "auc": "AUC",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "f1": "F1",
    "average_precision": "Average precision",
    "brier": "Brier score",
    "calibration_error": "Calibration error",
    "specificity_at_90": "Specificity at 90% sensitivity",
    "specificity_at_95": "Specificity at 95% sensitivity",
}
VERDICTS = {
    "higher": "higher",
    "lower": "lower",
    "no_evidence": "no evidence of a difference",
    "not_after_correction": "no evidence of a difference after Holm's correction",
    "neither_beats_chance": "neither beats chance, so this says nothing",
    "too_few_patients": f"fewer than {MIN_CASES} patients in a class, so this says nothing",
    "unavailable": "could not be compared",
}
SPLIT_NAMES = {"patient": "patient", "image": "image", "copy": "augmented copy"}


def decimal(value: float | None, signed: bool = False) -> str:
    return NO_FIGURE if value is None else format(value, "+z.3f" if signed else "z.3f")


def span(figure: dict[str, Any], signed: bool = False) -> str:
    if figure["low"] is None:
        return NO_FIGURE
    return f"{decimal(figure['low'], signed)} to {decimal(figure['high'], signed)}"


def with_interval(figure: dict[str, Any], signed: bool = False, label: str = "") -> str:
    if figure["low"] is None:
        return decimal(figure["mean"], signed)
    return f"{decimal(figure['mean'], signed)} ({label}{span(figure, signed)})"


def p_value(p: float | None, bound: bool = False, spaced: bool = False) -> str:
    """`bound` marks a value that is only an upper limit; `spaced` is for a sentence, after the letter p."""
    if p is None:
        return NO_FIGURE
    sign, digits = "≤" if bound else "", f"{p:#.3g}" if p < 0.1 else f"{p:.2f}"
    if p < 0.0001:
        sign, digits = "<", "0.0001"
    return f"{sign or '='} {digits}" if spaced else sign + digits


def corrected_p(comparison: dict[str, Any]) -> str:
    return f"corrected p {p_value(comparison['p_holm'], comparison['p_is_bound'], spaced=True)}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def arm_label(name: str, results: dict[str, Any]) -> str:
    """An arm's name, with its deliberate faults beside it wherever it appears."""
    leak = results["arms"].get(name, {}).get("leak") or {}
    marks = ["leaks"] if leak.get("leaks") else []
    if leak.get("shuffled_labels") and "shuffled" not in name:
        marks.append("shuffled")
    return f"{name} [{', '.join(marks)}]" if marks else name


def quoted_arm(name: str, results: dict[str, Any]) -> str:
    """For a sentence, in which an arm named `none` or `both` would read as a word."""
    return f"“{arm_label(name, results)}”"


def comparison_label(comparison: dict[str, Any], results: dict[str, Any]) -> str:
    return f"{arm_label(comparison['first'], results)} vs {arm_label(comparison['second'], results)}"


def value_range(values: Sequence[float], spec: str = ",") -> str:
    return " to ".join(dict.fromkeys([format(min(values), spec), format(max(values), spec)]))


def duration(seconds: float) -> str:
    if seconds < 120:
        return counted(round(seconds), "second")
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
