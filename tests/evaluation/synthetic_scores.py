"""Cohorts and predictions with a known AUC, shaped as a run's tables."""

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri

_IDS = ["dataset", "sample_id", "image_id", "lesion_id", "patient_id", "patient", "label"]


def make_samples(patients=100, dataset="films", seed=0):
    """Two views of one lesion for each patient; odd patients are malignant."""
    random = np.random.default_rng(seed)
    number = np.repeat(np.arange(patients), 2)
    patient = pd.Series([f"{dataset}-P{n:05}" for n in number])
    view = np.tile(["CC", "MLO"], patients)
    suspicion = np.clip(np.round(number % 2 * 1.5 + random.normal(1, 1, patients)[number]), 0, 4).astype(int)
    return pd.DataFrame(
        {
            "dataset": dataset,
            "sample_id": patient + "_" + view + "_1",
            "image_id": patient + "_" + view,
            "lesion_id": patient + "_1",
            "patient_id": patient,
            "patient": patient,
            "label": number % 2,
            "has_lesion": True,
            "laterality": random.choice(["L", "R"], patients)[number],
            "view": view,
            "vendor": None,
            "density": random.choice(list("1234"), patients)[number],
            "birads": np.array(["3", "4a", "4b", "4c", "5"])[suspicion],
        }
    )


def fold_of(samples, folds):
    return pd.factorize(samples["patient"])[0] // 2 % folds


def make_predictions(samples, arm="a", auc=0.8, folds=5, noise=0, **columns):
    """Binormal scores. A patient's views share most of their noise, as real ones do."""
    random = np.random.default_rng(noise)
    patient = pd.factorize(samples["patient"])[0]
    error = 0.9 * random.normal(size=len(samples))[patient] + 0.19**0.5 * random.normal(size=len(samples))
    separation = 2**0.5 * ndtri(auc)
    score = expit(max(separation, 0.3) * (separation * (samples["label"] - 0.5) + error))
    fit = {"arm": arm, "seed": 0, "fold": fold_of(samples, folds), "role": "test", "unit": "roi"}
    decision = {"score": score, "threshold": 0.5, "lesion_threshold": 0.5, "calibrated": True}
    return samples[_IDS].assign(**fit | decision | {"scheme": "patient"} | columns)


def as_copies(predictions, scheme, copies=2, folds=5):
    """The rows as a leak arm gives them."""
    parts = [predictions.assign(sample_id=predictions["sample_id"] + f"#{n}") for n in range(copies)]
    rows = pd.concat(parts, ignore_index=True).assign(scheme=scheme)
    if scheme != "patient":
        rows["fold"] = np.random.default_rng(0).integers(folds, size=len(rows))
    return rows


def with_shuffled_labels(samples):
    return samples.assign(label=np.random.default_rng(1).permutation(samples["label"][::2]).repeat(2))
