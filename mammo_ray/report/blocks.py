"""The parts that a report is built from. They hold plain text, which each output format escapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from mammo_ray.report import wording


@dataclass(frozen=True)
class Number:
    """A figure as it is read, with the values that a spreadsheet gets in its place."""

    text: str
    values: dict[str, float | None]
    """By the suffix that each adds to the column's heading."""
    interval: str = ""


Cell = str | Number


def plain(value: float | None, spec: str = ".3f") -> Number:
    return Number(wording.NO_FIGURE if value is None else format(value, spec), {"": value})


def count(value: float) -> Number:
    return plain(value, ",.0f" if value == round(value) else ",.1f")


def extent(values: Sequence[float], spec: str = ",") -> Number:
    return Number(wording.value_range(values, spec), {" from": min(values), " to": max(values)})


def probability(value: float | None, bound: bool = False) -> Number:
    return Number(wording.p_value(value, bound), {"": value})


def estimate(figure: dict[str, Any] | None, signed: bool = False) -> Number:
    figure = figure or dict.fromkeys(["mean", "low", "high"])
    values = {"": figure["mean"], " low": figure["low"], " high": figure["high"]}
    interval = "" if figure["low"] is None else wording.span(figure, signed)
    return Number(wording.decimal(figure["mean"], signed), values, interval)


@dataclass(frozen=True)
class Table:
    kind: ClassVar[str] = "table"
    name: str
    """The stem of its CSV and LaTeX files."""
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    grouped: bool = False
    """The first column names groups of rows, and the page shows each name once."""
    folded: bool = False
    """A table for look-up, closed until the reader opens it."""

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(row[i], Number) for row in self.rows) for i in range(len(self.headings))]


@dataclass(frozen=True)
class Figure:
    kind: ClassVar[str] = "figure"
    caption: str
    panels: dict[str, bytes]
    """SVG files by their stems, shown one above another."""


@dataclass(frozen=True)
class Text:
    kind: ClassVar[str] = "text"
    paragraphs: Sequence[str]


@dataclass(frozen=True)
class Bullets:
    kind: ClassVar[str] = "bullets"
    points: Sequence[str]


@dataclass(frozen=True)
class Notice:
    """What a reader must not miss."""

    kind: ClassVar[str] = "notice"
    title: str
    points: Sequence[str]


@dataclass(frozen=True)
class Finding:
    kind: ClassVar[str] = "finding"
    sentence: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Exhibit:
    pictures: Sequence[bytes]
    caption: str
    sample: str


@dataclass(frozen=True)
class Gallery:
    kind: ClassVar[str] = "gallery"
    title: str
    exhibits: Sequence[Exhibit]


Block = Table | Figure | Text | Bullets | Notice | Finding | Gallery


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Chapter:
    """One run, or the comparison of several."""

    title: str
    subtitle: str
    opening: Sequence[Block]
    sections: Sequence[Section] = field(default_factory=list)
    prefix: str = ""
    """Keeps its files apart from those of other chapters."""


def with_content(blocks: Sequence[Block]) -> list[Block]:
    """Builders return empty tables, figures and lists where nothing applies; this drops them."""
    parts = ("rows", "panels", "paragraphs", "points", "exhibits")
    return [block for block in blocks if all(getattr(block, part, True) for part in parts)]
