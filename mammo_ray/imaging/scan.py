"""A decoded image file, what its header says, and the limits on both."""

from dataclasses import dataclass

import numpy as np

from mammo_ray.errors import UserError

WHITE = 65535
MAX_PIXELS = 200_000_000
MIN_SIDE = 8
SPACING_RANGE_MM = (0.001, 5.0)
CUT_SHORT = "it ends before its pixels do. Copy or download it again."


class ImageError(UserError):
    """A file that cannot be used. `reason` names no file or patient, so a dataset's card may keep it."""

    def __init__(self, reason: str, file: object = None) -> None:
        super().__init__(f"{file}: {reason}" if file else reason)
        self.reason, self.file = reason, str(file or "")

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.reason, self.file)


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    spacing_mm: tuple[float, float] | None = None
    """Between columns, then between rows: x before y, unlike DICOM."""
    vendor: str | None = None
    laterality: str | None = None
    view: str | None = None
    states_polarity: bool = False
    """The file says whether dense tissue is bright, as DICOM does."""

    def __post_init__(self) -> None:
        size = f"it has {self.width:,} x {self.height:,} pixels"
        if self.width * self.height > MAX_PIXELS:
            raise ImageError(f"{size}, and the limit is {MAX_PIXELS // 10**6} megapixels. Downsize it.")
        if min(self.width, self.height) < MIN_SIDE:
            raise ImageError(f"{size}, and each side needs at least {MIN_SIDE}. Use the full image.")


@dataclass(frozen=True)
class Scan:
    levels: np.ndarray
    """uint16 over its whole range, rows by columns, dense tissue bright."""
    header: Header

    @property
    def pixels(self) -> np.ndarray:
        """The levels as float32 in 0..1."""
        return self.levels / np.float32(WHITE)

    @property
    def has_8_bits(self) -> bool:
        return not (self.levels[::5, ::5] % 257).any()

    @property
    def spacing_mm(self) -> tuple[float, float] | None:
        return self.header.spacing_mm

    @property
    def vendor(self) -> str | None:
        return self.header.vendor


def to_levels(values: np.ndarray) -> np.ndarray:
    """Values in 0..1 as uint16."""
    return np.rint(np.clip(values, 0, 1) * WHITE).astype(np.uint16)


def bits_in_use(brightest: float) -> int:
    """The least of the usual depths that holds this value."""
    return next((bits for bits in (8, 10, 12, 14) if brightest < 1 << bits), 16)


def look_up(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`table[codes]`, in strips: NumPy would otherwise widen a whole image of codes to 64 bits."""
    result = np.empty(codes.shape, table.dtype)
    for top in range(0, len(codes), 64):
        np.take(table, codes[top : top + 64], out=result[top : top + 64], mode="clip")
    return result
