"""The kept columns as evaluation reads them: as subgroups, or as an ordered reference such as BI-RADS."""

import re

import numpy as np
import pandas as pd

from mammo_ray.errors import UserError
from mammo_ray.evaluation.metrics import MIN_CASES
from mammo_ray.settings import Evaluation

_NOT_DESCRIPTIVE = {
    "sample_id",
    "image_id",
    "lesion_id",
    "patient_id",
    "exam_id",
    "patient",
    "label",
    "has_lesion",
}
# Datasets have a table of their own, and the rest are ingest's measurements, not the user's columns.
_ONLY_WHEN_NAMED = {
    "dataset",
    "spacing_mm",
    "intensity",
    "is_tissue",
    "source_width",
    "source_height",
    *"xywh",
}
_MOST_GROUPS = 12
_MISSING, _RARE = "(not given)", "(rare values)"
_BIRADS_NAME = re.compile(r"bi[-_ ]?rads|assessment", re.IGNORECASE)
_BIRADS_PREFIX = r"^bi[-_ ]?rads\s*"
# A plain 4 is ranked with 4b, in the middle of its subdivisions.
_BIRADS_FOUR = {"4a": "3.75", "4b": "4", "4c": "4.25"}
# 0 asks for more imaging and 6 follows a biopsy, so neither is a degree of suspicion.
_BIRADS_UNRANKED = (0, 6)


def require_column(samples: pd.DataFrame, column: str, setting: str) -> None:
    usable = [name for name in samples.columns if name not in _NOT_DESCRIPTIVE]
    if column not in usable:
        raise UserError(
            f"evaluation.{setting} names {column!r}, which is not a descriptive column of the data. "
            f"Choose from: {', '.join(usable)}."
        )


def subgroup_columns(samples: pd.DataFrame, settings: Evaluation) -> dict[str, pd.Series]:
    """Each sample's group under each subgroup column, as ordered categories."""
    if settings.subgroups is not None:
        return {name: _groups(samples, name) for name in settings.subgroups if name in samples}
    names = [name for name in samples.columns if name not in _NOT_DESCRIPTIVE | _ONLY_WHEN_NAMED]
    columns = {name: _groups(samples, name) for name in names if 2 <= samples[name].nunique() <= _MOST_GROUPS}
    return {name: groups for name, groups in columns.items() if groups.nunique() > 1}


def reference_ranks(samples: pd.DataFrame, column: str) -> pd.Series:
    """Higher is more suspicious; NaN where the column gives no rank."""
    text = _text(samples[column])
    plain = text.str.lower().str.replace(_BIRADS_PREFIX, "", regex=True)
    ranks = _numbers(plain.replace(_BIRADS_FOUR))
    unordered = text[text.notna() & ranks.isna()]
    if len(unordered):
        raise UserError(
            f"evaluation.reference is {column!r}, whose value {unordered.iloc[0]!r} has no order. "
            "Use numbers that rise with suspicion, or BI-RADS categories, and leave unknown values empty."
        )
    if _BIRADS_NAME.search(column) or plain.isin(list(_BIRADS_FOUR)).any():
        return ranks.mask(ranks.isin(_BIRADS_UNRANKED))
    return ranks


def _text(values: pd.Series) -> pd.Series:
    text = values.astype(str).str.strip()
    return text.mask(text == "")


def _numbers(text: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(text, errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def _groups(samples: pd.DataFrame, column: str) -> pd.Series:
    text = _text(samples[column])
    numbers = _numbers(text)
    numeric = numbers.count() == text.count()
    if numeric and numbers.nunique() > _MOST_GROUPS:
        quarters = numbers.groupby(pd.qcut(numbers, 4, labels=False, duplicates="drop"))
        text = quarters.transform("min").map("{:g} to ".format) + quarters.transform("max").map("{:g}".format)
        text = text.where(numbers.notna())
    # A value that few patients share could name one of them, and gives no figure anyway.
    patients = samples["patient"].groupby(text).nunique()
    common = patients.index[patients >= MIN_CASES]
    order = numbers.groupby(text).min()[common].sort_values().index if numeric else common
    named = text.where(text.isin(common), _RARE).where(text.notna(), _MISSING)
    return named.astype(pd.CategoricalDtype(list(dict.fromkeys([*order, _RARE, _MISSING])), ordered=True))
