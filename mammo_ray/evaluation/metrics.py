"""Metrics of scored cases, under many weightings at once. Malignant is 1 and positive.

`weights` has a row for each case and a column for each weighting; a bootstrap draw is one column.
Each metric comes back with one value for each column, NaN where a class that it needs is absent.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

MIN_CASES = 5
"""Below this many cases of a class, nothing is fitted to a group or concluded from it."""
CALIBRATION_BINS = 10
FALSE_POSITIVE_RATES = np.linspace(0, 1, 101)
"""Where ROC curves are read."""

_SENSITIVITY_PERCENT = {"specificity_at_90": 90, "specificity_at_95": 95}
METRICS = (
    "auc",
    "accuracy",
    "sensitivity",
    "specificity",
    "f1",
    "average_precision",
    "brier",
    "calibration_error",
    *_SENSITIVITY_PERCENT,
)
CORE_METRICS = METRICS[:4]


def auc(labels: ArrayLike, scores: ArrayLike) -> float | None:
    """Area under the ROC curve, ties counting half. None for one class, or where a score is not finite."""
    values = np.asarray(scores, dtype=np.float64)
    if not np.isfinite(values).all():
        return None
    area = _Ranking(np.asarray(labels) == 1, values, np.ones((len(values), 1))).auc()[0]
    return None if np.isnan(area) else float(area)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, and NaN where there is nothing to divide by."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def calibration_bin(scores: np.ndarray) -> np.ndarray:
    return np.minimum((scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def weighted_metrics(
    malignant: np.ndarray,
    scores: np.ndarray,
    called: np.ndarray,
    weights: np.ndarray,
    core_only: bool = False,
) -> dict[str, np.ndarray]:
    """`METRICS`, or only `CORE_METRICS`. `malignant` and `called` (as malignant) are boolean."""
    ranking = _Ranking(malignant, scores, weights)
    positives, negatives = ranking.positives, ranking.negatives
    total = positives + negatives
    true_positives = weights[malignant & called].sum(axis=0, dtype=np.float64)
    false_positives = weights[~malignant & called].sum(axis=0, dtype=np.float64)
    values = {
        "auc": ranking.auc(),
        "accuracy": ratio(true_positives + negatives - false_positives, total),
        "sensitivity": ratio(true_positives, positives),
        "specificity": ratio(negatives - false_positives, negatives),
    }
    if core_only:
        return values
    errors = scores - malignant
    bins = calibration_bin(scores)
    # einsum stays on one thread; BLAS would spin on cores that training needs.
    gaps = sum(np.abs(np.einsum("i,ij->j", errors[bins == b], weights[bins == b])) for b in np.unique(bins))
    return values | {
        "f1": ratio(2 * true_positives, (positives + true_positives + false_positives) * (positives > 0)),
        "brier": ratio(np.einsum("i,ij->j", errors**2, weights), total),
        "calibration_error": ratio(np.asarray(gaps), total),
        **ranking.precision_and_specificities(),
    }


def weighted_roc(malignant: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sensitivity at each of `FALSE_POSITIVE_RATES` (rows) under each weighting (columns)."""
    order = np.argsort(-scores, kind="stable")
    cuts = np.flatnonzero(np.diff(scores[order], prepend=np.inf, append=-np.inf))
    hits = _running_total(weights[order] * malignant[order, None])[cuts]
    alarms = _running_total(weights[order] * ~malignant[order, None])[cuts]
    usable = np.flatnonzero((hits[-1] > 0) & (alarms[-1] > 0))
    curves = np.full((len(FALSE_POSITIVE_RATES), weights.shape[1]), np.nan)
    if len(usable):
        # Laid end to end, all the curves are read in one interpolation.
        offsets = 2.0 * np.arange(len(usable))
        along = alarms[:, usable] / alarms[-1, usable] + offsets
        wanted = FALSE_POSITIVE_RATES[:, None] + offsets
        read = np.interp(wanted.T, along.T.ravel(), (hits[:, usable] / hits[-1, usable]).T.ravel())
        curves[:, usable] = read.T
    return curves


def _running_total(weights: np.ndarray) -> np.ndarray:
    """Row k holds the sum of the first k rows."""
    totals = np.zeros((len(weights) + 1, weights.shape[1]))
    totals[1:] = weights
    if weights.shape[1] < 256:
        return np.cumsum(totals, axis=0, out=totals)
    # Over wide rows this is several times faster than cumsum, which walks down one column at a time.
    for above, row in pairwise(totals):
        row += above
    return totals


class _Ranking:
    """For each malignant case, highest score first, the weight of the benign cases that outrank it."""

    def __init__(self, malignant: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        order = np.argsort(-scores, kind="stable")
        sick, well = order[malignant[order]], order[~malignant[order]]
        self._ranks = -scores[sick]
        self._weights = weights[sick].astype(np.float64)
        self._benign_total = _running_total(weights[well])
        self._benign_higher = np.searchsorted(-scores[well], self._ranks, side="left")
        self._benign_not_lower = np.searchsorted(-scores[well], self._ranks, side="right")
        self._alarms = self._benign_total[self._benign_not_lower]
        self.positives = self._weights.sum(axis=0)
        self.negatives = self._benign_total[-1]

    def auc(self) -> np.ndarray:
        tied = not np.array_equal(self._benign_higher, self._benign_not_lower)
        outranking = (self._alarms + self._benign_total[self._benign_higher]) / 2 if tied else self._alarms
        return 1 - ratio(np.einsum("ij,ij->j", self._weights, outranking), self.positives * self.negatives)

    def precision_and_specificities(self) -> dict[str, np.ndarray]:
        """Average precision, and the best specificity among the cuts that reach each sensitivity."""
        both_classes = self.positives * self.negatives > 0
        if not both_classes.any():
            return dict.fromkeys(["average_precision", *_SENSITIVITY_PERCENT], self.auc())
        hits = _running_total(self._weights)[np.searchsorted(self._ranks, self._ranks, side="right")]
        precision = hits / np.maximum(hits + self._alarms, 1)
        summed = np.einsum("ij,ij->j", self._weights, precision)
        values = {"average_precision": ratio(summed, self.positives * both_classes)}
        for name, percent in _SENSITIVITY_PERCENT.items():
            first = (hits < np.ceil(percent * self.positives / 100)).sum(axis=0)
            alarms = self._alarms[first, np.arange(len(first))]
            values[name] = 1 - ratio(alarms, self.negatives * both_classes)
        return values
