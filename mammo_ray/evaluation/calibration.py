"""What is fitted on validation patients: Platt's calibration and the decision threshold."""

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict

from mammo_ray.evaluation.metrics import MIN_CASES
from mammo_ray.settings import Evaluation

DEFAULT_THRESHOLD = 0.5
# A smaller slope, or a smaller spread of log-odds, is rounding noise and would flatten the ranking.
_NEGLIGIBLE = 1e-6


class Calibration(BaseModel):
    """Turns a network's log-odds into a probability of malignancy. The default changes nothing."""

    model_config = ConfigDict(frozen=True)

    slope: float = 1.0
    intercept: float = 0.0
    fitted: bool = False
    prevalence: float | None = None
    """The share of malignant validation cases, which the probabilities assume."""

    def apply(self, log_odds: np.ndarray) -> np.ndarray:
        return _sigmoid(self.slope * np.asarray(log_odds, dtype=np.float64) + self.intercept)


def fit_calibration(log_odds: ArrayLike, labels: ArrayLike, bias: float = 0) -> Calibration:
    """Platt's fit. Where it would rest on too few cases or not keep the ranking, only a known `bias` is removed."""
    values, malignant = np.asarray(log_odds, dtype=np.float64), np.asarray(labels) == 1
    prevalence = float(malignant.mean()) if len(malignant) else None
    if not _can_fit(values, malignant) or values.std() < _NEGLIGIBLE:
        return Calibration(intercept=0 - bias, prevalence=prevalence)
    positives, negatives = malignant.sum(), (~malignant).sum()
    # Platt's targets keep the slope finite when the classes separate.
    targets = np.where(malignant, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    gain, offset = _logistic_fit((values - values.mean()) / values.std(), targets)
    if gain < _NEGLIGIBLE:
        return Calibration(intercept=0 - bias, prevalence=prevalence)
    slope = gain / values.std()
    return Calibration(
        slope=slope, intercept=offset - slope * values.mean(), fitted=True, prevalence=prevalence
    )


def choose_threshold(scores: ArrayLike, labels: ArrayLike, evaluation: Evaluation) -> float:
    """The cut for `score >= threshold`. A rule puts it midway between scores, out of rounding's reach."""
    if not isinstance(evaluation.threshold, str):
        return evaluation.threshold
    values, malignant = np.asarray(scores, dtype=np.float64), np.asarray(labels) == 1
    distinct = np.unique(values)
    if not _can_fit(values, malignant) or len(distinct) < 2:
        return DEFAULT_THRESHOLD
    cuts = (distinct + np.append(0, distinct[:-1])) / 2
    positives, negatives = malignant.sum(), (~malignant).sum()
    hits = positives - np.searchsorted(np.sort(values[malignant]), distinct)
    if evaluation.threshold == "sensitivity":
        return float(cuts[hits / positives >= evaluation.target_sensitivity][-1])
    alarms = negatives - np.searchsorted(np.sort(values[~malignant]), distinct)
    youden = hits * negatives - alarms * positives
    return float(cuts[youden.argmax()]) if youden.max() > 0 else DEFAULT_THRESHOLD


def _can_fit(values: np.ndarray, malignant: np.ndarray) -> bool:
    return bool(min(malignant.sum(), (~malignant).sum()) >= MIN_CASES and np.isfinite(values).all())


def _sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


def _logistic_fit(values: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Slope and intercept by Newton's method, halving any step that raises the loss."""
    design = np.stack([values, np.ones_like(values)], axis=1)

    def loss(parameters: np.ndarray) -> float:
        log_odds = design @ parameters
        return float((np.logaddexp(0, log_odds) - targets * log_odds).sum())

    fit = np.zeros(2)
    for _ in range(100):
        predicted = _sigmoid(design @ fit)
        curvature = (design.T * predicted * (1 - predicted)) @ design + 1e-12 * np.eye(2)
        step = np.linalg.solve(curvature, design.T @ (predicted - targets))
        while loss(fit - step) > loss(fit):
            step /= 2
        fit -= step
        if np.abs(step).max() < 1e-10:
            break
    return fit
