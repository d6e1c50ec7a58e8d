"""The stored form of a breast, a lesion or a cell: what every input is derived from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    """uint16, rows by columns, square pixels, dense tissue bright. A lesion lies at the exact centre."""
    spacing_mm: float | None = None
    """Side of one pixel, where the source gave a spacing."""
    lesion_width: float | None = None
    """Of the lesion's box, in these pixels."""
    lesion_height: float | None = None
