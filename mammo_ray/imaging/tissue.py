"""Which parts of a picture are tissue, air and labels. Cropping and the checks on boxes all ask this mask."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from mammo_ray.imaging.lesion import Box
from mammo_ray.imaging.resizing import shrink
from mammo_ray.imaging.scan import WHITE, ImageError

_SEARCH_SIDE = 256
_FILM_EDGE = 0.08
_LEAST_AIR, _LEAST_TISSUE = 0.08, 0.04
# Of the way from air to the tissue's median. Fat under the skin is barely brighter than air.
_TISSUE_FROM = 0.12
# The share of a picture's variation that lies in its finest detail. Tissue is cloudy; noise and cells are not.
_MOST_FINE_DETAIL = 0.72


@dataclass(frozen=True)
class Tissue:
    """The masks are uint8, on a copy of the picture whose longer side is at most 256 pixels."""

    small: np.ndarray
    breast: np.ndarray
    """All of a picture that shows no air, such as a window cut around a lesion."""
    clutter: np.ndarray
    """Labels, markers and the film's edges."""
    air_level: int
    source_shape: tuple[int, int]

    @property
    def intensity(self) -> float:
        """The breast's mean level in 0..1."""
        return float(self.small[self.breast > 0].mean() / WHITE)

    @property
    def is_breast_tissue(self) -> bool:
        """It is cloudy, as a breast or a piece of one is."""
        grey = _without_rim(shrink(self.small, 64)).astype(np.float32)
        fine = grey - cv2.GaussianBlur(grey, (0, 0), 1.5)
        return bool(fine.std() < _MOST_FINE_DETAIL * grey.std())

    def require_within(self, box: Box) -> None:
        """A network gives a score for air too, and it would look like any other."""
        scale_y, scale_x = np.divide(self.small.shape, self.source_shape)
        # The middle of the box, since a corner that grazes the skin shows no lesion.
        x, y = box.centre
        rows = slice(max(0, math.floor((y - box.h / 4) * scale_y)), math.ceil((y + box.h / 4) * scale_y))
        columns = slice(max(0, math.floor((x - box.w / 4) * scale_x)), math.ceil((x + box.w / 4) * scale_x))
        # A box that fills much of its picture is that of a bare crop, whose dark parts are not air.
        is_crop = box.w * box.h > math.prod(self.source_shape) / 4
        # A dense mass in fat that has faded to black can pass for a marker, but it is no air.
        middle = self.small[rows, columns]
        is_solid = middle.size and middle.min() > self.intensity * WHITE
        if not (is_crop or is_solid or self.breast[rows, columns].any()):
            raise ImageError(
                f"the lesion at x {box.x:.0f}, y {box.y:.0f} lies in the black background. Check its position: "
                "x runs right and y down from the top left, and the picture must not have been mirrored since."
            )


def find_tissue(levels: np.ndarray) -> Tissue:
    if levels.min() == levels.max():
        raise ImageError("it is blank: every pixel has the same value. Export it again, or leave it out.")
    small = shrink(levels, _SEARCH_SIDE)
    smooth, inside = cv2.medianBlur(small, 3), within_film_edges(small)
    everything = np.ones(small.shape, np.uint8)
    whole = Tissue(small, everything, 1 - everything, 0, levels.shape)
    air, dense, share = _air(smooth[inside])
    if share < _LEAST_AIR:
        return whole
    typical = float(np.median(smooth[inside & (smooth > air + 0.015 * (dense - air))]))
    bright = (smooth > air + _TISSUE_FROM * (typical - air)) & inside
    plates = _plates(smooth, bright, min(air + 1.5 * (typical - air), 0.9 * smooth.max()))
    core = _largest_parts(bright & ~plates)
    if core.mean() < _LEAST_TISSUE:
        return whole

    # Where the air is clean, as in a dark picture, anything above it may be tissue.
    around = smooth[inside & ~bright & (grown(core, 8) == 0)]
    fog = air + 2 * max(0, np.percentile(around, 90) - air) if around.size else np.inf
    dim = (bright | (smooth > fog + 0.002 * (dense - air))) & inside
    labels = plates | _hard_islands(smooth, bright & ~plates, core, typical)
    breast = _largest_parts(dim & (grown(labels, 1) == 0)) | core
    # Soft islands near the breast are denser tissue in fat that has faded to black.
    outlines, _ = cv2.findContours(breast, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = grown(cv2.fillConvexPoly(np.zeros_like(core), cv2.convexHull(np.concatenate(outlines)), (1,)), 4)
    breast |= (dim & (grown(labels, 1) == 0)) & hull
    clutter = (grown(bright, 2) & (1 - hull)) | (grown(labels, 2) & (1 - core)) | grown(plates, 1) | ~inside
    return Tissue(small, breast & (1 - clutter), clutter, round(air), levels.shape)


def with_dark_air(levels: np.ndarray, keep_if_in_doubt: bool = False) -> np.ndarray:
    """A negative is inverted. Its air is a large, flat, white area along the picture's edge."""
    stride = max(1, max(levels.shape) // 128)
    sample = _without_rim(cv2.medianBlur(np.ascontiguousarray(levels[::stride, ::stride]), 3))
    top = int(sample.max())
    level, dense, white = _air(top - sample)
    edge = top - np.concatenate([sample[0], sample[-1], sample[:, 0], sample[:, -1]])
    if white < 2 * _LEAST_AIR or np.mean(edge <= level + 0.04 * (dense - level)) < 0.25:
        return levels
    # Bright tissue fades gradually where air ends at once, and a white border leaves a rectangle.
    darker = top - sample > level + 0.03 * (dense - level)
    fading = np.mean(darker & (top - sample < level + 0.09 * (dense - level)))
    _, _, width, height = cv2.boundingRect(darker.astype(np.uint8))
    if fading > 0.6 * white or not 2 * _LEAST_TISSUE * darker.size < darker.sum() < 0.94 * width * height:
        return levels
    # White padding around an ordinary mammogram leaves its black air as it was.
    black = _air(sample)[2]
    if black > white / 3 or (keep_if_in_doubt and black >= _LEAST_AIR):
        return levels
    if black >= _LEAST_AIR:
        raise ImageError(
            "it has both white and black background, so it may be a negative. Save it with black air only."
        )
    return WHITE - levels


def within_film_edges(small: np.ndarray) -> np.ndarray:
    """False on the nearly white lines that run the whole length of a scanned film's border."""
    white = small > 0.9 * small.max()
    inside = np.ones(small.shape, bool)
    if white.mean() > 0.5:
        return inside
    for lines, share in ((inside, white.mean(axis=1)), (inside.T, white.mean(axis=0))):
        border = np.minimum(np.arange(len(share)), np.arange(len(share))[::-1]) < _FILM_EDGE * len(share)
        lines[border & (share > 0.9)] = False
    return inside


def grown(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), disc(radius))


def disc(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))


def _without_rim(small: np.ndarray) -> np.ndarray:
    """Where a film's own edges lie."""
    rows, columns = (round(0.05 * side) for side in small.shape)
    return small[rows : len(small) - rows, columns : small.shape[1] - columns]


def _air(values: np.ndarray) -> tuple[float, float, float]:
    """The level of air and of dense tissue, and the share of air, which is far darker than tissue and flat."""
    values = np.sort(values.ravel()[::3])
    air, dense = float(values[len(values) * 4 // 100]), float(values[len(values) * 99 // 100])
    if air >= 0.35 * dense:
        return air, dense, 0
    return air, dense, float(np.mean(np.abs(values - air) <= 0.03 * (dense - air)))


def _largest_parts(mask: np.ndarray) -> np.ndarray:
    # Opening cuts the thin bridges by which labels and edges touch the breast.
    solid = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, disc(max(mask.shape) // 50))
    _, parts, stats, _ = cv2.connectedComponentsWithStats(solid)
    areas = stats[:, cv2.CC_STAT_AREA] * (np.arange(len(stats)) > 0)
    # A second large part may be the other half of a breast that a dark band divides.
    return (areas >= max(1, areas.max() / 2)).astype(np.uint8).take(np.asarray(parts, int))


def _plates(smooth: np.ndarray, bright: np.ndarray, level: float) -> np.ndarray:
    """Small bright rectangles that border on air without a slope: marker plates, also where they touch the skin."""
    plates = np.zeros(smooth.shape, np.uint8)
    contours, _ = cv2.findContours(
        (smooth > level).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )
    beside_air = grown(~bright, 2)
    for contour in contours:
        area, (_, sides, _) = cv2.contourArea(contour), cv2.minAreaRect(contour)
        if max(16, 0.8 * sides[0] * sides[1]) < area < 0.04 * smooth.size:
            columns, rows = contour[:, 0].T
            if beside_air[rows, columns].mean() > 0.3:
                cv2.fillPoly(plates, [contour], (1,))
    return plates > 0


def _hard_islands(smooth: np.ndarray, bright: np.ndarray, core: np.ndarray, typical: float) -> np.ndarray:
    """Letters and markers: they stand apart from the breast, are bright, and are nearly as bright at the rim."""
    count, parts = cv2.connectedComponents((bright & (grown(core, 1) == 0)).astype(np.uint8))
    found = parts > 0
    peaks = np.zeros(count)
    np.maximum.at(peaks, parts[found], smooth[found])
    means = np.bincount(parts[found], smooth[found], count) / np.maximum(
        np.bincount(parts[found], None, count), 1
    )
    hard = (peaks > typical) & (means > 0.5 * peaks)
    # What hangs on the breast is skin, a nipple or a fold.
    hard[parts[(grown(core, 2) > 0) & found]] = False
    return hard[parts] & found
