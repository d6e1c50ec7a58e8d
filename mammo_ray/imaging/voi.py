"""DICOM's grey-level pipeline as one look-up table: modality LUT, VOI, inversion, padding."""

from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue

from mammo_ray.imaging.scan import to_levels


class _Lut(NamedTuple):
    first: int
    bits: int
    entries: np.ndarray

    @property
    def white(self) -> int:
        # Some makers declare 16 bits for a table that holds 12, and some the reverse.
        used = max(1, int(self.entries.max()).bit_length())
        return (1 << (self.bits if 0 <= self.bits - used <= 1 else used)) - 1

    def apply(self, values: np.ndarray) -> np.ndarray:
        places = np.clip(np.rint(values - self.first), 0, len(self.entries) - 1)
        return self.entries[places.astype(int)].astype(float)


def values_of(dataset: Dataset, keyword: str) -> list[Any]:
    """An attribute as a list, whether it is absent, empty, single or multiple."""
    value = dataset.get(keyword)
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, MultiValue | list) else [value]


def grey_table(dataset: Dataset) -> np.ndarray:
    """The uint16 level for every 16-bit code. Bits above BitsStored are ignored."""
    bits = int(dataset.BitsStored)
    stored = _as_stored(np.arange(1 << 16), bits, signed=dataset.get("PixelRepresentation") == 1)
    shown = _voi(dataset, _modality(dataset, stored))
    # MONOCHROME1 and an INVERSE shape say the same thing, so together they still invert once.
    if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
        shown = 1 - shown
    if padding := values_of(dataset, "PixelPaddingValue"):
        ends = np.array(padding + values_of(dataset, "PixelPaddingRangeLimit"))
        if stored.min() < 0:
            ends = _as_stored(ends, 16, signed=True)
        shown[(stored >= ends.min()) & (stored <= ends.max())] = 0
    return to_levels(shown)


def _as_stored(codes: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    codes = codes & ((1 << bits) - 1)
    return np.where(codes >> (bits - 1), codes - (1 << bits), codes) if signed else codes


def _modality(dataset: Dataset, stored: np.ndarray) -> np.ndarray:
    if lut := _first_lut(dataset, "ModalityLUTSequence"):
        return lut.apply(stored)
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    return stored * float(slope) + float(intercept)


def _voi(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    """The first VOI LUT; else the first window with a width; else the whole range. In 0..1."""
    if lut := _first_lut(dataset, "VOILUTSequence"):
        return lut.apply(values) / lut.white
    function = str(dataset.get("VOILUTFunction") or "LINEAR").upper()
    windows = zip(values_of(dataset, "WindowCenter"), values_of(dataset, "WindowWidth"), strict=False)
    for centre, width in ((float(c), float(w)) for c, w in windows if c != "" and w != ""):
        if function == "SIGMOID" and width > 0:
            return 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
        if function == "LINEAR_EXACT" and width > 0:
            return np.clip((values - centre) / width + 0.5, 0, 1)
        if width > 1:
            return np.clip((values - centre + 0.5) / (width - 1) + 0.5, 0, 1)
    return (values - values.min()) / max(np.ptp(values), 1e-9)


def _first_lut(dataset: Dataset, keyword: str) -> _Lut | None:
    for item in dataset.get(keyword) or []:
        if not (item.get("LUTDescriptor") and item.get("LUTData")):
            continue
        count, first, bits = item.LUTDescriptor
        if not isinstance(item.LUTData, bytes):
            return _Lut(first, bits, np.array(values_of(item, "LUTData")))
        word = ">u2" if dataset.original_encoding[1] is False else "<u2"
        return _Lut(first, bits, np.frombuffer(item.LUTData, "u1" if len(item.LUTData) == count else word))
    return None
