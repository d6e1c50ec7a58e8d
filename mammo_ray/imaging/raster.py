"""PNG, TIFF, PGM and JPEG files, at their full depth."""

import re
from collections.abc import Callable
from typing import IO

import cv2
import imagecodecs
import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin, TiffImagePlugin

from mammo_ray.imaging.scan import CUT_SHORT, WHITE, Header, ImageError, Scan, bits_in_use, look_up, to_levels

SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".jpg", ".jpeg")

_PGM_WHITE = re.compile(rb"P5(?:(?:\s|#[^\n]*\n)+(\d+)){3}")
# `Image.open` would apply Pillow's limit on pixels, which is lower than ours and set for the whole process.
_OPENERS: dict[bytes, Callable[[IO[bytes]], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    **dict.fromkeys((b"II", b"MM"), TiffImagePlugin.TiffImageFile),
    **dict.fromkeys((b"P1", b"P2", b"P3", b"P4", b"P5", b"P6"), PpmImagePlugin.PpmImageFile),
}
_TIFF_PHOTOMETRIC, _ORIENTATION, _TIFF_PLANAR = 262, 274, 284


def read_header(file: IO[bytes]) -> Header:
    return Header(*_open(file).size)


def decode(file: IO[bytes]) -> Scan:
    # Pillow reads headers, and notices a truncated JPEG, but would drop 16-bit colour to 8 bits.
    image = _open(file)
    header = Header(*image.size)
    if image.format == "JPEG" or image.mode in ("1", "P"):
        return Scan(grey_levels(np.asarray(image.convert("L"))), header)
    file.seek(0)
    data = file.read()
    if image.format == "PNG":
        return Scan(grey_levels(imagecodecs.png_decode(data)), header)
    if image.format == "TIFF":
        tags = image.getexif()
        values = imagecodecs.tiff_decode(data)
        planar = values.ndim == 3 and tags.get(_TIFF_PLANAR) == 2
        levels = grey_levels(np.moveaxis(values, 0, -1) if planar else values)
        return Scan(WHITE - levels if tags.get(_TIFF_PHOTOMETRIC) == 0 else levels, header)
    # OpenCV would print its own complaint about a cut file.
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    grey = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH)
    cv2.utils.logging.setLogLevel(level)
    if grey is None:
        raise ImageError(CUT_SHORT)
    declared = int(found[1]) if (found := _PGM_WHITE.match(data)) else WHITE
    return Scan(grey_levels(grey, None if declared == WHITE else declared), header)


def grey_levels(values: np.ndarray, white: int | None = None) -> np.ndarray:
    """Grey, grey with alpha, RGB or RGBA as uint16 levels.

    Without `white`, the depth is the least of 8, 10, 12, 14 and 16 bits that holds the brightest pixel:
    exports often leave a 12-bit picture unscaled in a 16-bit file, which then does not say so.
    """
    if values.ndim == 3:
        values = values[..., 0] if values.shape[2] < 3 else _grey(values)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= WHITE:
        raise ImageError("its values do not lie within 0 and 65,535. Save it with 8 or 16 unsigned bits.")
    if values.dtype.kind == "f" and high <= 1:
        return to_levels(values)
    white = white or (1 << bits_in_use(high)) - 1
    codes = values if values.dtype.kind == "u" else values.astype(np.uint16)
    return look_up(to_levels(np.arange(white + 1) / white), codes)


def _grey(colour: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(np.ascontiguousarray(colour[..., :3]), cv2.COLOR_RGB2GRAY)


def _open(file: IO[bytes]) -> Image.Image:
    start = file.read(2)
    file.seek(0)
    try:
        image = _OPENERS[start](file)
    except (KeyError, SyntaxError) as error:
        raise ImageError(
            "it is not a readable DICOM, PNG, TIFF, PGM, JPEG or LJPEG image. Copy or export it again."
        ) from error
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise ImageError("it is a multi-frame TIFF. Save each picture as its own file.")
    # Asking a PNG for tags that its header lacks would decode it.
    if (image.format == "TIFF" or "exif" in image.info) and image.getexif().get(_ORIENTATION) in range(2, 9):
        raise ImageError(
            "its EXIF orientation tag turns or mirrors it. Only some programs obey that, so a position "
            "in it could mean two places. Save it without the tag, as you saw it when you marked it."
        )
    return image
