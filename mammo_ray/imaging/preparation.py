"""From a stored picture to a network's input. Training and prediction both call `prepare`."""

import cv2
import numpy as np

from mammo_ray.errors import UserError
from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.resizing import resize
from mammo_ray.settings import Input


def prepare(picture: Picture, settings: Input) -> np.ndarray:
    """uint16 pixels of `settings.prepared_shape`."""
    if isinstance(settings.size, tuple):
        return _in_proportion(picture, settings)
    region = Picture(_lesion_window(picture, settings)) if settings.unit == "roi" else picture
    return _equalised(_resized(region, *settings.prepared_shape), settings)


def _in_proportion(picture: Picture, settings: Input) -> np.ndarray:
    height, width = settings.shape
    extent = picture.pixels.shape[0] * picture.pixel_aspect, picture.pixels.shape[1]
    scale = min(height / extent[0], width / extent[1])
    rows, columns = (max(1, round(side * scale)) for side in extent)
    breast, half = _resized(picture, rows, columns), columns // 2
    if breast[:, :half].sum() < breast[:, columns - half :].sum():
        breast = np.ascontiguousarray(breast[:, ::-1])
    above = (height - rows) // 2
    return np.pad(_equalised(breast, settings), ((above, height - rows - above), (0, width - columns)))


def _resized(picture: Picture, height: int, width: int) -> np.ndarray:
    pixels = picture.pixels
    if pixels.shape == (height, width):
        return pixels
    # A breast of format 2 may shrink along one axis and grow along the other.
    if picture.frame:
        return resize(pixels, width, height)
    shrinking = pixels.shape[0] > height and pixels.shape[1] > width
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
    )


def _equalised(pixels: np.ndarray, settings: Input) -> np.ndarray:
    if not settings.clahe_clip:
        return pixels
    # OpenCV's clip limit is for 256 bins; with 65,536 it would clip every occupied one.
    clahe = cv2.createCLAHE(settings.clahe_clip, (settings.clahe_tiles, settings.clahe_tiles))
    return clahe.apply((pixels >> 8).astype(np.uint8)).astype(np.uint16) * np.uint16(257)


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
    margin = settings.prepared_shape[0] / settings.shape[0]
    size = round((settings.window_pixels or settings.shape[0]) * margin)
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
