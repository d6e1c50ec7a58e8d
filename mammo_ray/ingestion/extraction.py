"""From an image file to its pictures and samples. Ingest and prediction both go through `extract`."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mammo_ray.datasets.store import FORMAT
from mammo_ray.imaging import breast_format1
from mammo_ray.imaging.breast import crop_breast
from mammo_ray.imaging.lesion import Box, crop_lesion, outline_of_mask, require_one_lesion
from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.reader import decode_file, naming, read_image
from mammo_ray.imaging.resizing import to_8_bits
from mammo_ray.imaging.scan import Scan
from mammo_ray.imaging.tissue import find_tissue
from mammo_ray.ingestion.cases import Case
from mammo_ray.ingestion.landmarks import landmarks_of
from mammo_ray.ingestion.rows import Entry, Position
from mammo_ray.ingestion.signatures import signature_of
from mammo_ray.storage import Location

ASSUMED_RADIUS_MM = 10
# Without a spacing: the same size on a film that is 300 mm long.
_ASSUMED_RADIUS_SHARE = ASSUMED_RADIUS_MM / 300


@dataclass(frozen=True)
class Lesion:
    picture: Picture
    box: Box
    outline: np.ndarray | None
    """Corners as x, y, where the row gave an outline or a mask. Both are in the source file's pixels."""


@dataclass(frozen=True)
class Extracted:
    breast: Picture
    lesions: dict[str, Lesion]
    """By `sample_id`."""
    measured: dict[str, Any]
    """The columns of a sample that come from the file, and its lesions' `boxes`."""


def extract(case: Case, picture_format: int = FORMAT, scan: Scan | None = None) -> Extracted:
    """The pictures as a dataset of `picture_format` holds them. `scan` stands in for the file."""
    scan = scan or read_image(case.file)
    spacing = scan.spacing_mm or case.spacing_mm

    def stored(picture: Picture) -> Picture:
        # Levels finer than the source's tell nothing and do not compress.
        return (
            replace(picture, pixels=to_8_bits(picture.pixels))
            if picture_format > 1 and scan.has_8_bits
            else picture
        )

    with naming(case.file):
        tissue = find_tissue(scan.levels)
    breast, intensity = (
        crop_breast(scan.levels, spacing, tissue)
        if picture_format > 1
        else breast_format1.crop_breast(scan.levels, spacing)
    )
    lesions = {}
    for entry in (entry for entry in case.entries if entry.position):
        outline = _outline(entry.position, scan)
        box = _box(entry.position, outline, scan, spacing)
        # A circle keeps its centre at the image's edge, as it marks the lesion's middle and not its extent.
        if entry.position.box and picture_format > 1:
            box = box.clipped(scan.header.width, scan.header.height)
        with naming(case.file):
            tissue.require_within(box)
        corners = None if outline is None else outline + 0.5
        lesions[entry.sample_id] = Lesion(stored(crop_lesion(scan.levels, box, spacing)), box, corners)
    measured = measure(scan, intensity, spacing) | {
        "landmarks": landmarks_of(tissue),
        "is_tissue": tissue.is_breast_tissue,
        "boxes": {name: list(lesion.box) for name, lesion in lesions.items()},
    }
    return Extracted(stored(breast), lesions, measured)


def measure(scan: Scan, intensity: float, spacing_mm: tuple[float, float] | None) -> dict[str, Any]:
    return {
        "view": scan.header.view,
        "vendor": scan.vendor,
        "spacing_mm": sum(spacing_mm) / 2 if spacing_mm else math.nan,
        "intensity": intensity,
        "signature": signature_of(scan.levels),
        "source_width": scan.header.width,
        "source_height": scan.header.height,
    }


def sample_of(entry: Entry, measured: dict[str, Any]) -> dict[str, Any]:
    """A row of the table of samples. For view and vendor, the manifest outranks the header."""
    return {
        "sample_id": entry.sample_id,
        "image_id": entry.image_id,
        "lesion_id": entry.lesion_id,
        "patient_id": entry.patient_id,
        "label": entry.label,
        "has_lesion": bool(entry.position),
        "split": entry.split,
        "exam_id": entry.exam_id,
        "aliases": entry.aliases,
        "finding": None,
        **dict(zip("xywh", measured["boxes"].get(entry.sample_id, [math.nan] * 4), strict=True)),
        **{name: value for name, value in measured.items() if name != "boxes"},
        **{name: getattr(entry, name) or measured[name] for name in ("view", "vendor")},
        "laterality": entry.laterality,
        **entry.kept,
        "image": entry.image,
        "row": entry.order,
    }


def _outline(position: Position, scan: Scan) -> np.ndarray | None:
    if position.outline:
        return np.array(position.outline)
    if not position.mask:
        return None
    file = Location(position.mask)
    with naming(file):
        mask = decode_file(file).levels
        outline = outline_of_mask(mask, scan.header.width, scan.header.height)
        if not (position.box or position.radius):
            require_one_lesion(mask)
    return outline


def _box(
    position: Position, outline: np.ndarray | None, scan: Scan, spacing: tuple[float, float] | None
) -> Box:
    if position.box:
        return position.box
    if position.centre and (position.radius or outline is None):
        if position.radius or not spacing:
            half_w = half_h = position.radius or _ASSUMED_RADIUS_SHARE * max(scan.levels.shape)
        else:
            half_w, half_h = ASSUMED_RADIUS_MM / spacing[0], ASSUMED_RADIUS_MM / spacing[1]
        return Box(position.centre[0] - half_w, position.centre[1] - half_h, 2 * half_w, 2 * half_h)
    return Box.around(np.asarray(outline))
