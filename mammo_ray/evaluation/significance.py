"""P-values: from bootstrap draws, from the papers' paired t-test, and Holm's correction."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


def bootstrap_p(differences: np.ndarray) -> float:
    """Two-sided, from resampled differences. It inverts the percentile interval."""
    known = differences[np.isfinite(differences)]
    rarer_side = min((known <= 0).sum(), (known >= 0).sum())
    return min(1.0, float(2 * (rarer_side + 1) / (len(known) + 1)))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down correction. A test that could not be made still counts in the family."""
    corrected: list[float | None] = [None] * len(p_values)
    floor = 0.0
    for rank, (p, index) in enumerate(sorted((p, i) for i, p in enumerate(p_values) if p is not None)):
        corrected[index] = floor = max(floor, min(1.0, p * (len(p_values) - rank)))
    return corrected


def paired_t_test(first: ArrayLike, second: ArrayLike) -> dict[str, Any] | None:
    """Two-sided, over the pairs with both values. None for one pair, or differences that do not vary."""
    differences = np.asarray(first, dtype=np.float64) - np.asarray(second, dtype=np.float64)
    differences = differences[np.isfinite(differences)]
    if len(differences) < 2 or np.ptp(differences) < 1e-12:
        return None
    from scipy.special import stdtr

    t = float(differences.mean() / differences.std(ddof=1) * math.sqrt(len(differences)))
    p = float(2 * stdtr(len(differences) - 1, -abs(t)))
    return {"difference": float(differences.mean()), "t": t, "pairs": len(differences), "p": p}
