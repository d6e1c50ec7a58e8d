"""What `predict` can read: an image, an array, a manifest, a DataFrame or a dataset, in parts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np
import pandas as pd

from mammo_ray.datasets.identity import IdSpace
from mammo_ray.datasets.store import (
    UNFINISHED,
    ParquetFile,
    is_dataset,
    open_dataset,
    picture_column,
    picture_from_row,
)
from mammo_ray.errors import UserError
from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.raster import grey_levels
from mammo_ray.imaging.reader import read_header
from mammo_ray.imaging.scan import Header, ImageError, Scan
from mammo_ray.imaging.tissue import with_dark_air
from mammo_ray.inference.record import ModelRecord
from mammo_ray.ingestion.cases import Case, cases_from_rows, positions_in_percent
from mammo_ray.ingestion.extraction import extract, sample_of
from mammo_ray.ingestion.problems import Problem, refusal
from mammo_ray.ingestion.tables import Row, frame_rows, read_table
from mammo_ray.storage import Location, LocationLike

Scorable: TypeAlias = LocationLike | np.ndarray | pd.DataFrame
BoxGiven = tuple[float, float, float, float] | None
SpacingGiven = float | tuple[float, float] | None

_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".xlsm", ".ods")
_CASES_IN_A_PART = 16


class SourcePart(Protocol):
    """A piece of a source that one process can read and score."""

    def load(self, record: ModelRecord) -> tuple[pd.DataFrame, dict[str, Picture]]:
        """Its samples, and the pictures of those that have one, by `picture_column` of the model's unit."""


@dataclass(frozen=True)
class Source:
    name: str
    parts: list[SourcePart]
    count: int
    ids: IdSpace = field(default_factory=IdSpace)


@dataclass(frozen=True)
class _Files:
    cases: Sequence[Case]
    array: Scan | None = None

    def load(self, record: ModelRecord) -> tuple[pd.DataFrame, dict[str, Picture]]:
        samples: list[dict] = []
        pictures: dict[str, Picture] = {}
        for case in self.cases:
            found = extract(case, record.picture_format, self.array)
            samples += [sample_of(entry, found.measured) for entry in case.entries]
            lesions = {name: lesion.picture for name, lesion in found.lesions.items()}
            pictures |= lesions if record.unit == "roi" else {case.image_id: found.breast}
        return pd.DataFrame(samples), pictures


@dataclass(frozen=True)
class _Shard:
    file: ParquetFile | None
    samples: pd.DataFrame

    def load(self, record: ModelRecord) -> tuple[pd.DataFrame, dict[str, Picture]]:
        if not self.file:
            return self.samples, {}
        pictures = {row["id"]: picture_from_row(row) for row in self.file.read().to_pylist()}
        return self.samples[self.samples[picture_column(record.unit)].isin(pictures)], pictures


def open_source(given: Scorable, record: ModelRecord, box: BoxGiven, spacing_mm: SpacingGiven) -> Source:
    if isinstance(given, np.ndarray):
        scan = _scan_of(given)
        case = _single_case(Location("/array"), box, spacing_mm, scan.header)
        _require_a_position([bool(case.entries[0].position)], record)
        return Source("array", [_Files([case], scan)], 1)
    if isinstance(given, pd.DataFrame):
        _refuse_box(box, spacing_mm, "a DataFrame")
        rows = frame_rows(given, ["image"])
        return _of_cases("table", _listed_cases(rows, Location.of("."), "The DataFrame"), record)
    location = Location.of(given)
    location.require_reachable()
    if location.is_dir() or is_dataset(location) or (location / UNFINISHED).exists():
        _refuse_box(box, spacing_mm, location)
        return _of_dataset(location, record)
    if location.name.lower().endswith(_TABLES):
        _refuse_box(box, spacing_mm, location)
        return _of_cases(
            location.name, _listed_cases(read_table(location, ["image"]), location.parent, location), record
        )
    return _of_cases(location.name, [_single_case(location, box, spacing_mm)], record)


def _of_dataset(location: Location, record: ModelRecord) -> Source:
    dataset = open_dataset(location)
    if dataset.card.kind != "mammograms":
        raise UserError(f"{location} holds cells. Give mammograms.")
    dataset.require_shards()
    samples = dataset.samples.assign(image=dataset.samples["image_id"], row=range(len(dataset.samples)))
    _require_a_position(samples["has_lesion"].tolist(), record)
    parts: list[SourcePart] = [_Shard(shard, samples) for shard in dataset.shards(record.unit)]
    if record.unit == "roi" and not samples["has_lesion"].all():
        parts.append(_Shard(None, samples[~samples["has_lesion"]]))
    return Source(location.name, parts, len(samples), dataset.card.ids)


def _of_cases(name: str, cases: list[Case], record: ModelRecord) -> Source:
    located = [bool(entry.position) for case in cases for entry in case.entries]
    _require_a_position(located, record)
    starts = range(0, len(cases), _CASES_IN_A_PART)
    return Source(name, [_Files(cases[at : at + _CASES_IN_A_PART]) for at in starts], len(located))


def _listed_cases(rows: list[Row], folder: Location, table: object) -> list[Case]:
    cases, problems = cases_from_rows(rows, folder, to_ingest=False)
    if problems := problems + positions_in_percent(cases) + _doubtful_lesions(cases):
        raise refusal(table, problems)
    return cases


def _doubtful_lesions(cases: list[Case]) -> list[Problem]:
    """Tables often number each patient's lesions from 1. Averaging those would mix patients."""
    lesions = defaultdict(list)
    for case in cases:
        for entry in (entry for entry in case.entries if not entry.patient_id):
            lesions[entry.lesion_id].append((entry, entry.view or case.header.view))
    problems = []
    rule = "these rows share a `lesion_id`, but cannot all be views of one lesion. Add a `patient_id` column."
    for name, rows in lesions.items():
        views = [view for _, view in rows if view]
        if len(set(views)) < len(views) or len(rows) > max(2, len(views)):
            problems += [Problem(entry.where, rule, name) for entry, _ in rows]
    return problems


def _single_case(
    image: Location, box: BoxGiven, spacing_mm: SpacingGiven, header: Header | None = None
) -> Case:
    """Checked as a manifest's row would be."""
    if (box is not None and len(box) != 4) or (spacing_mm is not None and np.size(spacing_mm) > 2):
        raise UserError(
            f"Give the box as (x, y, w, h) and the spacing as (x, y), not {box} and {spacing_mm}."
        )
    numbers = dict(zip("xywh", () if box is None else box, strict=False))
    if spacing_mm is not None:
        numbers |= dict(zip(("spacing_x_mm", "spacing_y_mm"), np.broadcast_to(spacing_mm, 2), strict=True))
    row = Row(
        image.name, {"image": image.name} | {name: repr(float(value)) for name, value in numbers.items()}
    )
    cases, problems = cases_from_rows([row], image.parent, False, lambda file: header or read_header(file))
    if problems:
        raise UserError("\n".join(f"{problem.value or image}: {problem.rule}" for problem in problems))
    return cases[0]


def _scan_of(array: np.ndarray) -> Scan:
    if array.dtype.kind not in "uif" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise UserError(
            f"The array has shape {array.shape} and type {array.dtype}. Give one image, rows by columns."
        )
    try:
        header = Header(array.shape[1], array.shape[0])
        values = array.astype(np.float32) if array.ndim == 3 and array.dtype.itemsize > 2 else array
        return Scan(with_dark_air(grey_levels(np.ascontiguousarray(values))), header)
    except ImageError as error:
        raise ImageError(error.reason, "The array") from error


def _refuse_box(box: BoxGiven, spacing_mm: SpacingGiven, source: object) -> None:
    if box is not None or spacing_mm is not None:
        raise UserError(f"--box and --spacing are for one image, and {source} gives its own. Leave them out.")


def _require_a_position(located: list[bool], record: ModelRecord) -> None:
    if record.unit == "roi" and not any(located):
        raise UserError(
            "This model scores marked lesions, and the source gives no position. "
            "Give --box X,Y,W,H for an image, or x, y, w and h in a manifest."
        )
