"""Where a lesion is, and the stored square around it. Pixel i covers the coordinates from i to i + 1."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from mammo_ray.imaging.picture import Frame, Picture
from mammo_ray.imaging.scan import WHITE, ImageError

CONTEXT = 4
LEAST_SIDE_MM = 64.0
MOST_PIXELS = 640

# Collections hold masks that were saved a little smaller than their image, in the same proportions.
_MASK_ASPECT_TOLERANCE = 0.02
# Two equal discs reach this with a gap of about half their width.
_MOST_HULL_FOR_ITS_PARTS = 1.5


class Box(NamedTuple):
    x: float
    y: float
    w: float
    h: float

    @property
    def centre(self) -> tuple[float, float]:
        return self.x + self.w / 2, self.y + self.h / 2

    @property
    def corners(self) -> np.ndarray:
        """Top left and bottom right, each as x, y."""
        return np.array([(self.x, self.y), (self.x + self.w, self.y + self.h)])

    @classmethod
    def between(cls, corners: np.ndarray) -> "Box":
        return cls(*corners[0].tolist(), *(corners[1] - corners[0]).tolist())

    def clipped(self, width: int, height: int) -> "Box":
        inside = self.corners.clip(0, (width, height))
        return self if (inside == self.corners).all() else self.between(inside)

    @classmethod
    def around(cls, outline: np.ndarray) -> "Box":
        """Of the pixels that an outline passes through, given as x, y indices."""
        (x, y), (w, h) = outline.min(axis=0), np.ptp(outline, axis=0) + 1
        return cls(float(x), float(y), float(w), float(h))


def crop_lesion(levels: np.ndarray, box: Box, spacing_mm: tuple[float, float] | None) -> Picture:
    """The square centred on the box, black past the image's edge."""
    step_x, step_y = spacing_mm or (1.0, 1.0)
    side = max(CONTEXT * max(box.w * step_x, box.h * step_y), LEAST_SIDE_MM if spacing_mm else 0)
    step = max(min(step_x, step_y), side / MOST_PIXELS)
    count = min(MOST_PIXELS, math.ceil(side / step - 1e-6))
    stride = np.array([step / step_x, step / step_y])
    corner = np.array(box.centre) - stride * count / 2

    columns, column_weights = _taps(corner[0], stride[0], count, levels.shape[1])
    rows, row_weights = _taps(corner[1], stride[1], count, levels.shape[0])
    left = columns.min()
    strip = _mix(levels[:, left : columns.max() + 1], rows, row_weights)
    square = _mix(np.ascontiguousarray(strip.T), columns - left, column_weights).T
    pixels = np.ascontiguousarray(np.rint(np.clip(square, 0, WHITE)), np.uint16)
    frame = Frame((float(corner[0]), float(corner[1])), (float(stride[0]), float(stride[1])))
    width, height = float(box.w / stride[0]), float(box.h / stride[1])
    return Picture(pixels, step if spacing_mm else None, width, height, frame=frame)


def is_mask(levels: np.ndarray) -> bool:
    """Whether it is black with one other value, allowing for JPEG's ringing."""
    top, sample = int(levels.max()), levels[::2, ::2]
    black, marked = float(np.mean(sample <= top // 5)), float(np.mean(sample >= top - top // 5))
    return black > 0.2 and black + marked > 0.98


def check_mask_size(mask_width: int, mask_height: int, width: int, height: int) -> None:
    if abs(mask_width * height / (mask_height * width) - 1) > _MASK_ASPECT_TOLERANCE:
        raise ImageError(
            f"the mask has {mask_width} x {mask_height} pixels and its image {width} x {height}. "
            "A mask must cover the whole image."
        )


def outline_of_mask(mask: np.ndarray, width: int, height: int) -> np.ndarray:
    """The marked region's outline, as x, y indices into an image of that size. Specks are ignored."""
    if not mask.any():
        raise ImageError("the mask marks no pixel. Draw the lesion, or leave the row's mask empty.")
    if not is_mask(mask):
        raise ImageError("the mask must be black, with the lesion in one value. Give the right file.")
    marked = (mask > mask.max() // 2).astype(np.uint8)
    if marked.shape != (height, width):
        marked = cv2.resize(marked, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    parts = _regions(marked)
    if not parts:
        raise ImageError("the mask marks only specks. Draw the whole lesion, or give its centre.")
    outline = parts[0] if len(parts) == 1 else cv2.convexHull(np.concatenate(parts))
    return outline.reshape(-1, 2).astype(float)


def require_one_lesion(mask: np.ndarray) -> None:
    """A box around two would be centred on the tissue between them."""
    # A low cut, so that lesions numbered 1, 2, 3 all count.
    parts = _regions((mask > mask.max() // 5).astype(np.uint8))
    apart = sum(cv2.contourArea(cv2.convexHull(part)) for part in parts)
    if parts and cv2.contourArea(cv2.convexHull(np.concatenate(parts))) > _MOST_HULL_FOR_ITS_PARTS * apart:
        raise ImageError(
            "the mask marks separate lesions. Give each its own row, with its own mask or a box."
        )


def _regions(marked: np.ndarray) -> list[np.ndarray]:
    """Their contours, without specks."""
    contours, _ = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    least = max(areas, default=0) / 10
    return [contour for contour, area in zip(contours, areas, strict=True) if area and area >= least]


def _taps(start: float, stride: float, count: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel along one axis, the source pixels that it draws on and their weights."""
    begins = (start + stride * np.arange(count))[:, None]
    if stride > 1 + 1e-9:
        sources = np.floor(begins) + np.arange(math.ceil(stride) + 1)
        weights = (
            np.clip(np.minimum(sources + 1, begins + stride) - np.maximum(sources, begins), 0, 1) / stride
        )
    else:
        positions = begins + stride / 2 - 0.5
        sources = np.floor(positions) + np.arange(-1, 3)
        far = np.abs(sources - positions)
        # Keys' cubic kernel.
        weights = np.where(far <= 1, (1.5 * far - 2.5) * far**2 + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2)
    weights[(sources < 0) | (sources >= length)] = 0
    return np.clip(sources, 0, length - 1).astype(int), weights.astype(np.float32)


def _mix(values: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Not a matrix product, whose rounding would depend on the machine's BLAS and its threads.
    mixed = np.zeros((len(sources), values.shape[1]), np.float32)
    for tap in range(sources.shape[1]):
        mixed += values[sources[:, tap]] * weights[:, tap, None]
    return mixed
