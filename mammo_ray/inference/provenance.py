"""What a model has seen, kept without a readable id."""

import base64
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mammo_ray.datasets.copies import copy_groups
from mammo_ray.datasets.identity import IdSpace, keys_of, known_ids
from mammo_ray.naming import digest

# A value may lie this far outside the training range, as a share of the bound, before it is pointed out.
_TOLERANCE = 0.1


class Seen(IdSpace):
    """The patients and pictures of one dataset."""

    salt: str
    patients: list[str]
    signatures: list[str]
    landmarks: list[str] = []
    """In base64, one for each signature. Format 1 has none."""

    @classmethod
    def of(cls, samples: pd.DataFrame, ids: IdSpace) -> Self:
        pictures = dict(
            sorted(zip(samples["signature"], (each or b"" for each in samples["landmarks"]), strict=True))
        )
        signatures = [signature.hex() for signature in pictures]
        # Salted, so that two models do not show which patients they share.
        salt = digest(signatures)
        return cls(
            **ids.model_dump(),
            salt=salt,
            patients=sorted({digest(salt, key) for _, id_ in known_ids(samples) for key in keys_of(id_)}),
            signatures=signatures,
            landmarks=[base64.b64encode(each).decode() for each in pictures.values()],
        )


def overlap(seen: Sequence[Seen], samples: pd.DataFrame, ids: IdSpace) -> np.ndarray:
    """For each sample, whether its patient or its picture is among those seen."""
    patients, spellings = set(), known_ids(samples)
    for each in (each for each in seen if each.may_share_ids(ids)):
        known, hashes = set(each.patients), each.hashes_of(spelling for _, spelling in spellings)
        for patient_id, spelling in spellings:
            if any(
                digest(each.salt, key) in known for key in keys_of(spelling) | hashes.get(spelling, set())
            ):
                patients.add(patient_id)

    pictures: dict[bytes, bytes] = {}
    for each in seen:
        for signature, landmarks in zip_longest(each.signatures, each.landmarks, fillvalue=""):
            pictures[bytes.fromhex(signature)] = base64.b64decode(landmarks)
    firsts = copy_groups([*pictures, *samples["signature"]], [*pictures.values(), *samples["landmarks"]])
    return samples["patient_id"].isin(patients).to_numpy() | (
        np.array(firsts[len(pictures) :]) < len(pictures)
    )


def blind_spot(seen: Iterable[Seen], ids: IdSpace) -> str | None:
    """Why `overlap` would miss a patient's other pictures, with the remedy."""
    return next((reason for each in seen if (reason := each.blind_spot(ids))), None)


class Domain(BaseModel):
    """The kind of images that a model learned from."""

    vendors: list[str]
    spacing_mm: tuple[float, float] | None
    intensity: tuple[float, float] | None
    only_tissue: bool = True
    """False for a model that has learnt from other pictures than mammograms, and so may judge them."""

    @classmethod
    def of(cls, rows: pd.DataFrame, earlier: Sequence["Domain"] = ()) -> Self:
        def span(name: str) -> tuple[float, float] | None:
            values = [*rows[name].dropna(), *(end for each in earlier for end in getattr(each, name) or ())]
            return (min(values), max(values)) if values else None

        vendors = {*rows["vendor"].dropna(), *(vendor for each in earlier for vendor in each.vendors)}
        return cls(
            vendors=sorted(vendors),
            spacing_mm=span("spacing_mm"),
            intensity=span("intensity"),
            only_tissue=rows["is_tissue"].mean() > 0.9,
        )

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
