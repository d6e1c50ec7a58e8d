"""DDSM's scanned films: lossless JPEG, described by the case's `.ics` file and calibrated by scanner."""

import re
from dataclasses import dataclass

import numpy as np

from mammo_ray.imaging.dicom import decode_jpeg
from mammo_ray.imaging.scan import Header, ImageError, Scan, look_up, to_levels
from mammo_ray.storage import Location

_DENSITY_RANGE = (0.05, 3.0)
_NAME = re.compile(r"(?P<case>[A-Z]_\d+_\d+)\.(?P<side>LEFT|RIGHT)_(?P<view>CC|MLO)\.LJPEG", re.IGNORECASE)


@dataclass(frozen=True)
class Film:
    header: Header
    """Its vendor is the scanner: DBA, LUMISYS, HOWTEK-A or HOWTEK-D."""
    case: str
    has_overlay: bool
    breast_density: str


def describe(file: Location) -> Film:
    name = _NAME.fullmatch(file.name)
    if not name:
        raise ImageError("an LJPEG file needs its DDSM name, such as A_1177_1.LEFT_CC.LJPEG. Restore it.")
    case, side, view = (part.upper() for part in name.groups())
    try:
        ics = (file.parent / f"{case.replace('_', '-')}.ics").read_bytes().decode("latin-1")
    except FileNotFoundError as error:
        raise ImageError("its case's .ics file is not beside it. Download the whole case.") from error
    scanner = re.search(r"DIGITIZER\s+(DBA|HOWTEK|LUMISYS)", ics)
    line = re.search(
        rf"{side}_{view}\s+LINES\s+(\d+)\s+PIXELS_PER_LINE\s+(\d+).*?RESOLUTION\s+([\d.]+)\s+(\w+)", ics
    )
    if not (scanner and line):
        raise ImageError("its .ics file lacks this view or a known DIGITIZER. Download the case again.")
    vendor = scanner[1] if scanner[1] != "HOWTEK" else "HOWTEK-A" if case[0] == "A" else "HOWTEK-D"
    spacing = float(line[3]) / 1000
    density = re.search(r"DENSITY[ \t]+(\d)", ics)
    header = Header(int(line[2]), int(line[1]), (spacing, spacing), vendor, side[0], view)
    return Film(header, case, line[4] == "OVERLAY", density[1] if density else "")


def decode(file: Location) -> Scan:
    header = describe(file).header
    codes = decode_jpeg(file.read_bytes())
    if codes.size != header.width * header.height:
        raise ImageError("its pixels do not have the size that its .ics states. Download the case again.")
    low, high = _DENSITY_RANGE
    table = to_levels((high - _optical_density(str(header.vendor))) / (high - low))
    # Where the stream's header swaps width and height, its samples are still in the .ics file's order.
    return Scan(look_up(table, codes.reshape(header.height, header.width)), header)


def _optical_density(scanner: str) -> np.ndarray:
    grey = np.arange(1 << 16)
    return {
        "DBA": (4.80662 - np.log10(np.maximum(grey, 1))) / 1.07553,
        "HOWTEK-A": 3.789 - 0.00094568 * grey,
        "HOWTEK-D": 3.96604 - 0.00099056 * grey,
        "LUMISYS": (4096.99 - grey) / 1009.01,
    }[scanner]
