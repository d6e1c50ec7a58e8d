"""Finding the breast in a mammogram, and the stored picture of it."""

import cv2
import numpy as np

from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.scan import WHITE, ImageError

LONGER_SIDE = 1024

_SEARCH_SIDE = 256
# Fat under the skin is barely brighter than air, so the cut is far lower than Otsu's would be.
_TISSUE_ABOVE = 0.06
_LEAST_AREA = 0.04
_FILM_EDGE = 0.08
_MARGIN = 4


def crop_breast(levels: np.ndarray, spacing_mm: tuple[float, float] | None) -> tuple[Picture, float]:
    """The breast with square pixels and without labels, and its mean level in 0..1."""
    if levels.min() == levels.max():
        raise ImageError("it is blank: every pixel has the same value. Export it again, or leave it out.")
    height, width = levels.shape
    small = shrink(levels, _SEARCH_SIDE)
    breast, clutter, air = _find_breast(small)

    x, y, w, h = cv2.boundingRect(_grown(breast, _MARGIN))
    scale_x, scale_y = width / small.shape[1], height / small.shape[0]
    crop = levels[
        round(y * scale_y) : round((y + h) * scale_y), round(x * scale_x) : round((x + w) * scale_x)
    ]

    step_x, step_y = spacing_mm or (1.0, 1.0)
    extent_x, extent_y = crop.shape[1] * step_x, crop.shape[0] * step_y
    step = max(min(step_x, step_y), max(extent_x, extent_y) / LONGER_SIDE)
    size = max(1, round(extent_x / step)), max(1, round(extent_y / step))
    pixels = _resize(crop, *size)
    pixels[cv2.resize(clutter[y : y + h, x : x + w], size, interpolation=cv2.INTER_NEAREST) > 0] = air
    return Picture(pixels, step if spacing_mm else None), float(small[breast > 0].mean() / WHITE)


def shrink(levels: np.ndarray, longer_side: int) -> np.ndarray:
    height, width = levels.shape
    scale = min(1.0, longer_side / max(height, width))
    return _resize(levels, max(1, round(width * scale)), max(1, round(height * scale)))


def _resize(levels: np.ndarray, width: int, height: int) -> np.ndarray:
    if width <= levels.shape[1] and height <= levels.shape[0]:
        return cv2.resize(levels, (width, height), interpolation=cv2.INTER_AREA)
    # OpenCV averages areas only when both axes shrink, so shrink first and then enlarge.
    shrunk = _resize(levels, min(width, levels.shape[1]), min(height, levels.shape[0]))
    return cv2.resize(shrunk, (width, height), interpolation=cv2.INTER_CUBIC)


def _find_breast(small: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Masks of the breast and of bright things that are not breast, and the level of air."""
    inside = _within_film_edges(small)
    smooth = cv2.medianBlur(small, 3)
    air, dense = np.percentile(smooth[inside], (5, 99))
    bright = smooth > air + _TISSUE_ABOVE * (dense - air)
    # Opening cuts the thin bridges by which labels and edges touch the breast.
    solid = cv2.morphologyEx(
        (bright & inside).astype(np.uint8), cv2.MORPH_OPEN, _disc(max(small.shape) // 50)
    )
    count, parts, stats, _ = cv2.connectedComponentsWithStats(solid)
    areas = stats[1:, cv2.CC_STAT_AREA]
    if count == 1 or areas.max() < _LEAST_AREA * small.size:
        return np.ones_like(solid), np.zeros_like(solid), round(air)
    # A second large part may be the other half of a breast that a dark band divides.
    breast = np.isin(parts, 1 + np.flatnonzero(areas >= areas.max() / 2)).astype(np.uint8)
    hull = cv2.fillConvexPoly(np.zeros_like(breast), cv2.convexHull(cv2.findNonZero(breast)), (1,))
    clutter = _grown(bright.astype(np.uint8), 2) & (1 - _grown(hull, _MARGIN))
    return breast, clutter | ~inside, round(air)


def _within_film_edges(small: np.ndarray) -> np.ndarray:
    """False on the nearly white lines that run the whole length of a scanned film's border."""
    white = small > 0.9 * small.max()
    inside = np.ones(small.shape, bool)
    if white.mean() > 0.5:
        return inside
    for lines, share in ((inside, white.mean(axis=1)), (inside.T, white.mean(axis=0))):
        border = np.minimum(np.arange(len(share)), np.arange(len(share))[::-1]) < _FILM_EDGE * len(share)
        lines[border & (share > 0.9)] = False
    return inside


def _grown(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask, _disc(radius))


def _disc(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
