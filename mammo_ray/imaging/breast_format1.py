"""The breast as datasets of format 1 hold it. A model that learnt from those is given new files in this form."""

import cv2
import numpy as np

from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.resizing import resize, shrink
from mammo_ray.imaging.scan import WHITE
from mammo_ray.imaging.tissue import disc, grown, within_film_edges

LONGER_SIDE = 1024

_SEARCH_SIDE = 256
# Fat under the skin is barely brighter than air, so the cut is far lower than Otsu's would be.
_TISSUE_ABOVE = 0.06
_LEAST_AREA = 0.04
_MARGIN = 4


def crop_breast(levels: np.ndarray, spacing_mm: tuple[float, float] | None) -> tuple[Picture, float]:
    """The breast with square pixels and without labels, and its mean level in 0..1."""
    height, width = levels.shape
    small = shrink(levels, _SEARCH_SIDE)
    breast, clutter, air = _find_breast(small)

    x, y, w, h = cv2.boundingRect(grown(breast, _MARGIN))
    scale_x, scale_y = width / small.shape[1], height / small.shape[0]
    crop = levels[
        round(y * scale_y) : round((y + h) * scale_y), round(x * scale_x) : round((x + w) * scale_x)
    ]

    step_x, step_y = spacing_mm or (1.0, 1.0)
    extent_x, extent_y = crop.shape[1] * step_x, crop.shape[0] * step_y
    step = max(min(step_x, step_y), max(extent_x, extent_y) / LONGER_SIDE)
    size = max(1, round(extent_x / step)), max(1, round(extent_y / step))
    pixels = resize(crop, *size)
    pixels[cv2.resize(clutter[y : y + h, x : x + w], size, interpolation=cv2.INTER_NEAREST) > 0] = air
    return Picture(pixels, step if spacing_mm else None), float(small[breast > 0].mean() / WHITE)


def _find_breast(small: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Masks of the breast and of bright things that are not breast, and the level of air."""
    inside = within_film_edges(small)
    smooth = cv2.medianBlur(small, 3)
    air, dense = np.percentile(smooth[inside], (5, 99))
    bright = smooth > air + _TISSUE_ABOVE * (dense - air)
    # Opening cuts the thin bridges by which labels and edges touch the breast.
    solid = cv2.morphologyEx((bright & inside).astype(np.uint8), cv2.MORPH_OPEN, disc(max(small.shape) // 50))
    count, parts, stats, _ = cv2.connectedComponentsWithStats(solid)
    areas = stats[1:, cv2.CC_STAT_AREA]
    if count == 1 or areas.max() < _LEAST_AREA * small.size:
        return np.ones_like(solid), np.zeros_like(solid), round(air)
    # A second large part may be the other half of a breast that a dark band divides.
    breast = np.isin(parts, 1 + np.flatnonzero(areas >= areas.max() / 2)).astype(np.uint8)
    hull = cv2.fillConvexPoly(np.zeros_like(breast), cv2.convexHull(cv2.findNonZero(breast)), (1,))
    clutter = grown(bright.astype(np.uint8), 2) & (1 - grown(hull, _MARGIN))
    return breast, clutter | ~inside, round(air)
