"""The stored form of a breast, a lesion or a cell: what every input is derived from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Frame:
    """A point of the stored picture lies at `origin + point * step` in the source file. Both are x, y."""

    origin: tuple[float, float]
    step: tuple[float, float]

    def to_source(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points) * self.step + self.origin

    def to_stored(self, points: np.ndarray) -> np.ndarray:
        return (np.asarray(points) - self.origin) / self.step


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray
    """uint16, rows by columns, dense tissue bright. A lesion lies at the exact centre."""
    spacing_mm: float | None = None
    """Width of one pixel, where the source gave a spacing."""
    lesion_width: float | None = None
    """Of the lesion's box, in these pixels."""
    lesion_height: float | None = None
    pixel_aspect: float = 1
    """A pixel's height over its width. Only a whole breast has another value than 1."""
    frame: Frame | None = None
    """Unknown for cells and in datasets of format 1."""
