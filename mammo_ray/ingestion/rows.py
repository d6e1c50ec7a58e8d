"""One manifest row: its columns, the spellings that each accepts, and what it means."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from mammo_ray.datasets.store import NORMAL
from mammo_ray.imaging.lesion import Box
from mammo_ray.imaging.scan import SPACING_RANGE_MM
from mammo_ray.ingestion.problems import Problem, RowError
from mammo_ray.ingestion.tables import Row, column_name

T = TypeVar("T")

POSITION_COLUMNS = ("x", "y", "w", "h", "center_x", "center_y", "radius", "mask", "outline")
MANIFEST_COLUMNS = {
    *("image", "image_id", "patient_id", "label", "sample_id", "lesion_id", "laterality", "view", "split"),
    *("spacing_x_mm", "spacing_y_mm", "spacing_mm", "vendor", "collection", "exam_id", "same_patient_as"),
    *POSITION_COLUMNS,
}
# Names that the table of samples, splits and predictions use themselves.
_RESERVED = {
    *("has_lesion", "intensity", "signature", "source_width", "source_height", "shard", "digest", "row"),
    *("dataset", "patient", "fold", "role", "scheme", "arm", "seed", "unit", "score", "key", "id"),
    *("landmarks", "aliases", "is_tissue", "fingerprint", "problem"),
}
_LABELS: dict[str, int | None] = {
    **dict.fromkeys(("benign", "b", "0", "false", "benign_without_callback"), 0),
    **dict.fromkeys(("malignant", "m", "1", "true"), 1),
    "normal": NORMAL,
    **dict.fromkeys(("none", "unlabelled", "unlabeled"), None),
}
_FINDINGS = {"mass": r"mass(es)?", "calcification": r"(micro-?)?calc(s|ifications?)?"}
_SIDES = {"l": "L", "left": "L", "r": "R", "right": "R"}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Position:
    """Where a row says that its lesion is. A box outranks a circle, and that an outline or a mask."""

    box: Box | None = None
    centre: tuple[float, float] | None = None
    radius: float | None = None
    outline: tuple[tuple[float, float], ...] = ()
    mask: str = ""

    def __bool__(self) -> bool:
        return bool(self.box or self.centre or self.outline or self.mask)


@dataclass(frozen=True)
class Entry:
    where: str
    order: int
    image: str
    """The path as it was written."""
    image_id: str
    sample_id: str
    lesion_id: str
    patient_id: str | None
    label: int | None
    laterality: str | None
    view: str | None
    split: str | None
    vendor: str | None
    spacing_mm: tuple[float, float] | None
    position: Position
    kept: dict[str, str | None]
    # An entry's repr names an ingest's request, which must stay what format 1 stored.
    exam_id: str | None = field(default=None, repr=False)
    aliases: str | None = field(default=None, repr=False)


def parse_row(row: Row, order: int, to_ingest: bool) -> Entry | list[Problem]:
    """The row's meaning, or all that is wrong with it. Ids that it does not give are left empty."""
    problems = []

    def attempt(parse: Callable[[], T], otherwise: T) -> T:
        try:
            return parse()
        except RowError as error:
            problems.append(error.at(row.where))
            return otherwise

    for column, text in {"image": row.given("image"), "patient_id": row.patient() or not to_ingest}.items():
        if not text:
            problems.append(Problem(row.where, f"`{column}` is empty. Fill it in.", row[column]))
    entry = Entry(
        where=row.where,
        order=order,
        image=row["image"],
        image_id=row.given("image_id"),
        sample_id=attempt(lambda: _identifier(row, "sample_id"), ""),
        lesion_id=attempt(lambda: _identifier(row, "lesion_id"), ""),
        patient_id=attempt(lambda: _identifier(row, "patient_id"), "") or None,
        label=attempt(lambda: _label(row, to_ingest), None),
        laterality=attempt(lambda: parse_side(row), None),
        view=row.given("view").upper() or None,
        split=attempt(lambda: _choice(row, "split", SPLITS, "train, validation or test"), None),
        vendor=row.given("vendor") or None,
        spacing_mm=attempt(lambda: _spacing(row), None),
        position=attempt(lambda: _position(row), Position()),
        kept={
            _kept_name(name, row): (_finding(row) if name == "finding" else row.text(name)) or None
            for name in row.cells
            if name not in MANIFEST_COLUMNS
        },
        exam_id=row.given("exam_id") or None,
        aliases=row.patient("same_patient_as") or None,
    )
    if entry.label == NORMAL and entry.position:
        problems.append(
            Problem(row.where, "a normal image has no lesion. Remove the position or correct the label.")
        )
    return problems or entry


def parse_side(row: Row) -> str | None:
    return _choice(row, "laterality", _SIDES, "L or R (left or right)")


def outline_text(points: np.ndarray) -> str:
    """Corners as the `outline` column holds them: `x y x y ...`."""
    return " ".join(f"{value:g}" for value in points.ravel())


def _label(row: Row, to_ingest: bool) -> int | None:
    if to_ingest and "label" in row.cells and not row.given("label") and row["label"].lower() != "none":
        raise RowError("`label` is empty. Fill it in, or write none.", row["label"])
    return _choice(row, "label", _LABELS, "benign or malignant (B or M, 0 or 1), normal or none")


def _finding(row: Row) -> str:
    text = row.text("finding")
    return next((name for name, words in _FINDINGS.items() if re.fullmatch(words, text, re.IGNORECASE)), text)


def _kept_name(name: str, row: Row) -> str:
    kept = name
    while kept in _RESERVED or (kept != name and kept in row.cells):
        kept = f"user_{kept}"
    return kept


def _identifier(row: Row, column: str) -> str:
    text = row.patient() if column == "patient_id" else row.given(column)
    if re.fullmatch(r"\d[.,]\d+E\+\d+|\dE\+\d+", text, re.IGNORECASE):
        raise RowError(
            f"a spreadsheet has rounded `{column}`. Format the column as text and refill it.", text
        )
    return text


def _choice(row: Row, column: str, meanings: dict[str, T], allowed: str) -> T | None:
    text = row.given(column)
    if text and column_name(text) not in meanings and text not in meanings:
        raise RowError(f"`{column}` must be {allowed}.", text)
    return meanings.get(column_name(text))


def _together(row: Row, *columns: str) -> list[float] | None:
    numbers = [number for column in columns if (number := row.number(column)) is not None]
    if 0 < len(numbers) < len(columns):
        raise RowError(
            f"give all of {', '.join(columns)}, or none.", ", ".join(row[name] for name in columns)
        )
    return numbers or None


def _spacing(row: Row) -> tuple[float, float] | None:
    steps = _together(row, "spacing_x_mm", "spacing_y_mm") or _together(row, "spacing_mm")
    low, high = SPACING_RANGE_MM
    if steps and not all(low <= step <= high for step in steps):
        raise RowError(f"pixel spacing must be in millimetres, from {low} to {high:g}.", str(steps))
    return (steps[0], steps[-1]) if steps else None


def _position(row: Row) -> Position:
    box, centre = _together(row, "x", "y", "w", "h"), _together(row, "center_x", "center_y")
    radius = row.number("radius")
    if box and min(box[2:]) <= 1:
        raise RowError(
            "`w` and `h` must be in pixels, and more than 1, not fractions of the image.",
            f"{row['w']}, {row['h']}",
        )
    if radius is not None and not box and (radius < 1 or not centre):
        raise RowError("`radius` must be at least 1 pixel, with center_x and center_y.", row["radius"])
    outline = _outline(row.given("outline"))
    if not box and (points := outline or centre) and np.max(points) <= 1:
        rule = "the position looks like fractions of the image, from 0 to 1. Give it in pixels."
        raise RowError(rule, row.given("outline")[:40] or f"{row['center_x']}, {row['center_y']}")
    return Position(
        box=Box(*box) if box else None,
        centre=(centre[0], centre[1]) if centre else None,
        radius=radius,
        outline=outline,
        mask=row.given("mask"),
    )


def _outline(text: str) -> tuple[tuple[float, float], ...]:
    words = text.split()
    if words and (
        len(words) % 2 or len(words) < 4 or not all(re.fullmatch(r"-?\d+\.?\d*", w) for w in words)
    ):
        raise RowError("`outline` must be the corners of a polygon in pixels: x y x y ...", text[:40])
    return tuple((float(x), float(y)) for x, y in zip(words[::2], words[1::2], strict=True))
