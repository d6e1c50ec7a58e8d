"""From a stored picture to a network's input. Training and prediction both call `prepare`."""

import cv2
import numpy as np

from mammo_ray.errors import UserError
from mammo_ray.imaging.picture import Picture
from mammo_ray.settings import Input


def prepare(picture: Picture, settings: Input) -> np.ndarray:
    """A uint16 square of side `settings.prepared_size`."""
    size = settings.prepared_size
    pixels = _lesion_window(picture, settings) if settings.unit == "roi" else picture.pixels
    if pixels.shape != (size, size):
        shrinking = min(pixels.shape) > size
        pixels = cv2.resize(
            pixels, (size, size), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
        )
    if settings.clahe_clip:
        # OpenCV's clip limit is for 256 bins; with 65,536 it would clip every occupied one.
        clahe = cv2.createCLAHE(settings.clahe_clip, (settings.clahe_tiles, settings.clahe_tiles))
        pixels = clahe.apply((pixels >> 8).astype(np.uint8)).astype(np.uint16) * np.uint16(257)
    return pixels


def window_side(picture: Picture, settings: Input) -> float:
    """Of what the network sees of a lesion, in the picture's pixels."""
    if settings.window_mm is None:
        return settings.context * max(picture.lesion_width or 0, picture.lesion_height or 0)
    if not picture.spacing_mm:
        raise UserError(
            f"A {settings.window_mm} mm window needs the pixel spacing, and this image has none. "
            "Give it with --spacing, or as spacing_x_mm and spacing_y_mm in a manifest."
        )
    return settings.window_mm / picture.spacing_mm


def _lesion_window(picture: Picture, settings: Input) -> np.ndarray:
    margin = settings.prepared_size / settings.size
    size = round((settings.window_pixels or settings.size) * margin)
    return centre_square(picture.pixels, window_side(picture, settings) * margin, size)


def centre_square(pixels: np.ndarray, side: float, size: int) -> np.ndarray:
    """The central `side` pixels, resampled to `size`, zero past the picture's edge."""
    if side > size:
        # A warp alone would alias.
        stored = len(pixels)
        reduced = max(1, round(stored * size / side))
        pixels = cv2.resize(pixels, (reduced, reduced), interpolation=cv2.INTER_AREA)
        side *= reduced / stored
    step = side / size
    origin = (len(pixels) - 1 - step * (size - 1)) / 2
    to_source = np.array([[step, 0, origin], [0, step, origin]])
    return cv2.warpAffine(pixels, to_source, (size, size), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
