"""DICOM's grey-level pipeline as one look-up table: modality LUT, VOI, inversion, padding."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.multival import MultiValue

from mammo_ray.imaging.scan import bits_in_use, to_levels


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
        indices = np.clip(np.rint(values - self.first), 0, len(self.entries) - 1)
        return self.entries[indices.astype(int)].astype(float)


def values_of(dataset: Dataset, keyword: str) -> list[Any]:
    """An attribute as a list, whether it is absent, empty, single or multiple."""
    value = dataset.get(keyword)
    if value is None or value == "":
        return []
    return list(value) if isinstance(value, MultiValue | list) else [value]


def grey_table(dataset: Dataset, codes: np.ndarray, bits: int) -> np.ndarray:
    """The uint16 level for every 16-bit code, given the image's own `codes`. Higher `bits` are ignored."""
    stored = _as_stored(np.arange(1 << 16), bits, signed=dataset.get("PixelRepresentation") == 1)
    padding = _padding(dataset, stored)
    sample = codes[:: max(1, len(codes) // 256), :: max(1, len(codes) // 256)].ravel()
    sample = sample[~padding[sample]] if not padding[sample].all() else sample
    # MONOCHROME1 and an INVERSE shape say the same thing, so together they still invert once.
    inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    )

    for voi in _vois(dataset, stored, stored[sample]):
        shown = 1 - voi if inverted else voi
        if _shows_tissue(shown[sample], stored[sample]):
            break
    shown[padding] = 0
    return to_levels(shown)


def _shows_tissue(shown: np.ndarray, stored: np.ndarray) -> bool:
    """False where a VOI misses the pixels, and leaves next to nothing, or a white silhouette in black air."""
    lit = shown > shown.min() + 0.01
    has_air = np.mean(np.abs(stored - np.median(stored[~lit])) <= 0.03 * np.ptp(stored)) > 0.08
    return bool(np.ptp(shown) > 1 / 8 and not (has_air and np.mean(shown > 0.99) > lit.mean() / 2))


def _padding(dataset: Dataset, stored: np.ndarray) -> np.ndarray:
    if not (padding := values_of(dataset, "PixelPaddingValue")):
        return np.zeros(len(stored), bool)
    ends = np.array(padding + values_of(dataset, "PixelPaddingRangeLimit"))
    if stored.min() < 0:
        ends = _as_stored(ends, 16, signed=True)
    return (stored >= ends.min()) & (stored <= ends.max())


def _as_stored(codes: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    codes = codes & ((1 << bits) - 1)
    return np.where(codes >> (bits - 1), codes - (1 << bits), codes) if signed else codes


def _modality(dataset: Dataset, stored: np.ndarray) -> np.ndarray:
    if lut := _first_lut(dataset, "ModalityLUTSequence"):
        return lut.apply(stored)
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    return stored * float(slope) + float(intercept)


def _vois(dataset: Dataset, stored: np.ndarray, used: np.ndarray) -> Iterator[np.ndarray]:
    """In order of preference, and in 0..1: the first VOI LUT, each window, and the range in use."""
    values = _modality(dataset, stored)
    if lut := _first_lut(dataset, "VOILUTSequence"):
        yield lut.apply(values) / lut.white
    function = str(dataset.get("VOILUTFunction") or "LINEAR").upper()
    windows = zip(values_of(dataset, "WindowCenter"), values_of(dataset, "WindowWidth"), strict=False)
    for centre, width in ((float(c), float(w)) for c, w in windows if c != "" and w != ""):
        if function == "SIGMOID" and width > 0:
            yield 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
        elif function == "LINEAR_EXACT" and width > 0:
            yield np.clip((values - centre) / width + 0.5, 0, 1)
        elif width > 1:
            yield np.clip((values - centre + 0.5) / (width - 1) + 0.5, 0, 1)
    if used.min() < 0:
        half = 1 << bits_in_use(2 * max(used.max(), -used.min() - 1)) - 1
        in_use = values[(stored >= -half) & (stored < half)]
    else:
        in_use = values[(stored >= 0) & (stored < 1 << bits_in_use(used.max()))]
    yield np.clip((values - in_use.min()) / max(np.ptp(in_use), 1e-9), 0, 1)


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
