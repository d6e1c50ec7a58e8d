"""Whether something other than the tissue, such as the scanner, gives the label away."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_REPORT_FROM_AUC = 0.65
_MOST_GROUPS = 12
_SUSPECTS = {
    "dataset": "source dataset",
    "site": "site",
    "vendor": "scanner's vendor",
    "image_size": "image size",
    "spacing_mm": "pixel spacing",
    "special_view": "kind of view (spot, magnified, implant or synthetic)",
}


def confound_notes(samples: "pd.DataFrame") -> list[str]:
    """Needs the column `patient`."""
    samples = samples[samples["label"].isin([0, 1])]
    samples = samples.assign(image_size=samples["source_width"] * samples["source_height"])
    notes = []
    for column, name in _SUSPECTS.items():
        if column in samples and (auc := _auc_beyond_chance(samples, column)) >= _REPORT_FROM_AUC:
            notes.append(
                f"Confound: the {name} alone predicts the label (AUC {auc:.2f}). "
                "A model can learn that in place of the lesion."
            )
    return notes


def _auc_beyond_chance(samples: "pd.DataFrame", column: str) -> float:
    """The AUC of scoring each sample by its group's share of malignancy; 0.5 if chance explains it."""
    values = samples[column]
    if values.dtype.kind in "if" and values.nunique() > _MOST_GROUPS:
        values = np.ceil(values.rank(pct=True) * 4)
    # A patient's views are not independent evidence, so each patient counts once in a group and class.
    distinct = samples[["patient", "label"]].assign(group=values.factorize()[0]).drop_duplicates()
    counts = distinct.groupby(["group", "label"]).size().unstack(fill_value=0).to_numpy(float)
    if min(counts.shape) < 2:
        return 0.5
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    freedom = len(counts) - 1
    # About the 99th percentile of the chi-squared distribution.
    if ((counts - expected) ** 2 / expected).sum() < freedom + 3.3 * np.sqrt(freedom) + 2.4:
        return 0.5
    benign, malignant = counts[np.argsort(counts[:, 1] / counts.sum(axis=1))].T
    return float(malignant @ (np.cumsum(benign) - benign / 2) / (benign.sum() * malignant.sum()))
