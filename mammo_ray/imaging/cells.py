"""Cells in a microscope field: an adaptive threshold, bounding boxes, and square patches."""

import cv2
import numpy as np

from mammo_ray.imaging.picture import Picture

_MOST_PIXELS = 300
_CONTEXT = 1.5


def find_cells(levels: np.ndarray, least_size: int) -> list[tuple[int, int, int]]:
    """Squares (x, y, side) around the objects that are at least `least_size` pixels wide and high."""
    smooth = cv2.GaussianBlur(levels.astype(np.float32), (0, 0), max(1.0, least_size / 12))
    contrast = np.abs(smooth - cv2.blur(smooth, (4 * least_size + 1,) * 2))
    # Phase contrast shows a cell as a dark body in a bright halo, so a departure either way counts.
    marked = (contrast > max(float(contrast.std()), 3 * float(np.percentile(contrast, 25)))).astype(np.uint8)
    marked = cv2.morphologyEx(marked, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    height, width = levels.shape
    squares = []
    for x, y, w, h, _ in cv2.connectedComponentsWithStats(marked)[2][1:].tolist():
        if min(w, h) < least_size:
            continue
        side = min(round(_CONTEXT * max(w, h)), height, width)
        left = min(max(x + (w - side) // 2, 0), width - side)
        top = min(max(y + (h - side) // 2, 0), height - side)
        squares.append((left, top, side))
    return sorted(set(squares))


def crop_cell(levels: np.ndarray, square: tuple[int, int, int], patch_size: int | None) -> Picture:
    x, y, side = square
    size = patch_size or min(side, _MOST_PIXELS)
    interpolation = cv2.INTER_AREA if size <= side else cv2.INTER_CUBIC
    return Picture(cv2.resize(levels[y : y + side, x : x + side], (size, size), interpolation=interpolation))
