"""The one image reader, for ingest and prediction. A file's content decides its format, except for LJPEG."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from mammo_ray.imaging import dicom, ljpeg, raster
from mammo_ray.imaging.scan import Header, ImageError, Scan
from mammo_ray.imaging.tissue import with_dark_air
from mammo_ray.storage import Location, LocationLike, is_storage_failure


def read_image(path: LocationLike) -> Scan:
    """Decode a mammogram, as ingest and prediction do. A negative is inverted.

    Args:
        path: A DICOM, PNG, TIFF, PGM, JPEG or DDSM LJPEG file, local or in a bucket.

    Returns:
        Its `pixels` (float32 in 0..1, rows by columns, dense tissue bright), its `spacing_mm` as x, y, and
        its `vendor`.

    Example:
        >>> scan = mammo_ray.read_image("left_cc.dcm")
        >>> rows, columns = scan.pixels.shape
    """
    file = Location.of(path)
    scan = decode_file(file)
    with naming(file):
        return Scan(with_dark_air(scan.levels, scan.header.states_polarity), scan.header)


def decode_file(file: Location) -> Scan:
    """For masks and microscope fields, whose white background does not make them negatives."""
    with naming(file):
        if _is_ljpeg(file):
            return ljpeg.decode(file)
        # A file past the limits is refused before it is fetched or held in memory.
        with file.open() as stream:
            _header(stream)
        stream = io.BytesIO(file.read_bytes())
        return dicom.decode(stream) if starts_as_dicom(stream) else raster.decode(stream)


def read_header(file: Location) -> Header:
    """Size, spacing and view, without decoding. Refuses what `read_image` would refuse from the header."""
    with naming(file):
        if _is_ljpeg(file):
            return ljpeg.describe(file).header
        with file.open() as stream:
            return _header(stream)


def starts_as_dicom(stream: IO[bytes]) -> bool:
    start = stream.read(132)
    stream.seek(0)
    return dicom.is_dicom(start)


@contextmanager
def naming(file: Location) -> Iterator[None]:
    """Turn whatever goes wrong with one file into an ImageError that names it."""
    try:
        with warnings.catch_warnings():
            # pydicom warns of each malformed attribute, quoting its value, which may identify a patient.
            # Pillow warns of damage that is reported as an error here anyway.
            warnings.filterwarnings("ignore", category=UserWarning, module=r"(pydicom|PIL)\b")
            yield
    except ImageError as error:
        raise ImageError(error.reason, file) from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise ImageError("there is no such file. Correct the path.", file) from error
    except PermissionError as error:
        raise ImageError("you may not read it. Ask for access.", file) from error
    except Exception as error:
        # An outage or a lack of memory must not pass for a bad file, which the user may have asked to skip.
        if is_storage_failure(error) or isinstance(error, MemoryError):
            raise
        # Each decoder has its own exceptions for damaged input, and most are not documented.
        reason = f"it is truncated or cannot be decoded ({type(error).__name__}). Copy or export it again."
        raise ImageError(reason, file) from error


def _header(stream: IO[bytes]) -> Header:
    if starts_as_dicom(stream):
        return dicom.header_of(dicom.read_attributes(stream))
    return raster.read_header(stream)


def _is_ljpeg(file: Location) -> bool:
    return file.name.upper().endswith(".LJPEG")
