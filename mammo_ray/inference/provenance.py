"""What a model has seen, kept without a readable id."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mammo_ray.datasets.audits import patient_key
from mammo_ray.datasets.signatures import same_pictures
from mammo_ray.naming import digest

# A value may lie this far outside the training range, as a share of the bound, before it is pointed out.
_TOLERANCE = 0.1


class Seen(BaseModel):
    """The patients and pictures of one dataset."""

    source: str | None
    salt: str
    patients: list[str]
    signatures: list[str]

    @classmethod
    def of(cls, rows: pd.DataFrame, source: str | None) -> Self:
        signatures = sorted({signature.hex() for signature in rows["signature"]})
        # Salted, so that two models do not show which patients they share.
        salt = digest(signatures)
        patients = sorted({_hashed(patient_id, salt) for patient_id in rows["patient_id"]})
        return cls(source=source, salt=salt, patients=patients, signatures=signatures)


def seen_by_dataset(rows: pd.DataFrame, sources: Mapping[str, str | None]) -> list[Seen]:
    return [Seen.of(part, sources[str(name)]) for name, part in rows.groupby("dataset")]


def overlap(seen: Iterable[Seen], rows: pd.DataFrame, source: str | None) -> np.ndarray:
    """For each row, whether its patient or its picture is among those seen."""
    found = np.zeros(len(rows), dtype=bool)
    for each in seen:
        if source is None or each.source in (None, source):
            known = set(each.patients)
            found |= [isinstance(id_, str) and _hashed(id_, each.salt) in known for id_ in rows["patient_id"]]
        pairs = same_pictures(list(rows["signature"]), [bytes.fromhex(text) for text in each.signatures])
        found[[row for row, _ in pairs]] = True
    return found


def _hashed(patient_id: str, salt: str) -> str:
    return digest(salt, patient_key(patient_id))


class Domain(BaseModel):
    """The kind of images that a model learned from."""

    vendors: list[str]
    spacing_mm: tuple[float, float] | None
    intensity: tuple[float, float] | None

    @classmethod
    def of(cls, rows: pd.DataFrame, earlier: Sequence["Domain"] = ()) -> Self:
        def span(name: str) -> tuple[float, float] | None:
            values = [*rows[name].dropna(), *(end for each in earlier for end in getattr(each, name) or ())]
            return (min(values), max(values)) if values else None

        vendors = {*rows["vendor"].dropna(), *(vendor for each in earlier for vendor in each.vendors)}
        return cls(vendors=sorted(vendors), spacing_mm=span("spacing_mm"), intensity=span("intensity"))

    def departures(self, rows: pd.DataFrame) -> dict[str, pd.Series]:
        """For each way of lying outside the training data, in words, the rows that do."""
        known = ", ".join(self.vendors) or "which named none"
        found = {
            f"vendor not in the training data ({known})": rows["vendor"].notna()
            & ~rows["vendor"].isin(self.vendors)
        }
        for name, words in (("spacing_mm", "pixel spacing"), ("intensity", "mean intensity")):
            if span := getattr(self, name):
                values = rows[name].astype(float)
                outside = (values < span[0] * (1 - _TOLERANCE)) | (values > span[1] * (1 + _TOLERANCE))
                found[f"{words} outside the training data's {span[0]:.2g} to {span[1]:.2g}"] = outside
        return found
