"""Resizing without aliasing."""

import cv2
import numpy as np


def shrink(levels: np.ndarray, longer_side: int) -> np.ndarray:
    height, width = levels.shape
    scale = min(1.0, longer_side / max(height, width))
    return resize(levels, max(1, round(width * scale)), max(1, round(height * scale)))


def resize(levels: np.ndarray, width: int, height: int) -> np.ndarray:
    if width <= levels.shape[1] and height <= levels.shape[0]:
        return cv2.resize(levels, (width, height), interpolation=cv2.INTER_AREA)
    # OpenCV averages areas only when both axes shrink, so shrink first and then enlarge.
    shrunk = resize(levels, min(width, levels.shape[1]), min(height, levels.shape[0]))
    return cv2.resize(shrunk, (width, height), interpolation=cv2.INTER_CUBIC)


def to_8_bits(levels: np.ndarray) -> np.ndarray:
    """The nearest of the 256 levels that an 8-bit file can hold. Resampling invents finer ones."""
    return cv2.convertScaleAbs(levels, alpha=1 / 257).astype(np.uint16) * np.uint16(257)
