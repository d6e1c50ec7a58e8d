"""The stored dataset: its card, its table of samples and its shards of pictures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import BaseModel

from mammo_ray.datasets.identity import IdSpace
from mammo_ray.errors import DamagedFileError, UserError
from mammo_ray.imaging.picture import Frame, Picture
from mammo_ray.storage import Location, LocationLike, Record

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

FORMAT = 2
CARD = "card.json"
UNFINISHED = "unfinished"
"""The folder of an ingest's receipts. It also marks a folder without a card as ours to continue."""
UNITS = ("image", "roi", "cell")
LABELS = ["benign", "malignant", "normal"]
NORMAL = LABELS.index("normal")
RECOGNISING = ["signature", "landmarks", "aliases"]
"""Columns by which a patient or a picture is known again. They stay out of a run's tables and of scores."""
# What format 1 lacks, and a dataset of cells has no use for.
_OPTIONAL = dict.fromkeys(("exam_id", "finding", "aliases", "landmarks")) | {"is_tissue": True}
FORMAT_1_NOTE = (
    "This dataset has format 1, in which trimmed or turned copies of a picture cannot be found. "
    "Ingest it again, into a new folder, to check for them."
)
_MEND = "Run the ingest command that made the dataset again, or restore the file from a copy."


class Exclusion(BaseModel):
    what: str
    reason: str
    """Free of ids and paths, so that a report may show it."""


class Counts(BaseModel):
    patients: int
    images: int
    samples: int
    lesions: int
    """Distinct lesions that have a position, however many views show each."""
    by_class: dict[str, int]
    """Samples in each class."""


class Card(Record, IdSpace):
    format: int = FORMAT
    kind: Literal["mammograms", "cells"]
    fingerprint: str
    """Of the samples and their pixels; not of paths, times or the division into shards."""
    classes: list[str]
    phantom: bool
    label_from: list[str]
    """Kept columns from which the label was made."""
    kept_columns: list[str]
    notes: list[str]
    excluded: list[Exclusion]
    counts: Counts
    request: str
    """Of the files and options that were ingested, to recognise the same command again."""
    samples_file: str
    shards: dict[str, list[str]]
    """For each unit, the names of its shards."""
    pixel_fingerprints: dict[str, str] = {}
    """For each unit, of its pictures alone."""
    checksums: dict[str, str] = {}
    """By path within the dataset."""

    @property
    def ids(self) -> IdSpace:
        return IdSpace(source=self.source, id_key=self.id_key, collections=self.collections)


@dataclass(frozen=True)
class ParquetFile:
    """A shard or the table of samples."""

    file: Location
    checksum: str | None

    def read(self, **options: Any) -> "pa.Table":
        """`options` are those of `pyarrow.parquet.read_table`."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        data = self.file.read_checked(self.checksum, _MEND)
        try:
            return pq.read_table(pa.BufferReader(data), **options)
        except (pa.ArrowInvalid, OSError) as error:
            raise DamagedFileError.of(self.file, _MEND) from error


@dataclass(frozen=True)
class StoredDataset:
    """A dataset that has been ingested. Its `card` describes it, and `samples` is its table."""

    location: Location
    card: Card

    @cached_property
    def samples(self) -> "pd.DataFrame":
        """One row for each manifest row or cell patch, without pixels."""
        return self._index.drop(columns="shard")

    def shards(self, unit: str) -> list[ParquetFile]:
        return [self._file(shard_path(unit, name)) for name in self.card.shards.get(unit, [])]

    def pixel_fingerprint(self, unit: str) -> str:
        """Names the unit's pictures in fits. In format 1 it also covers every column."""
        return self.card.pixel_fingerprints.get(unit, self.card.fingerprint)

    def read_pictures(self, unit: str, ids: Iterable[str]) -> dict[str, Picture]:
        """Pictures by `image_id` for the unit `image`, and by `sample_id` otherwise."""
        wanted = list(dict.fromkeys(ids))
        index = self._index[self._index["has_lesion"]] if unit == "roi" else self._index
        column = picture_column(unit)
        pictures: dict[str, Picture] = {}
        for name, here in index[index[column].isin(wanted)].groupby("shard")[column]:
            table = self._file(shard_path(unit, str(name))).read(filters=[("id", "in", list(here))])
            pictures |= {row["id"]: picture_from_row(row) for row in table.to_pylist()}
        return {key: pictures[key] for key in wanted}

    def require_shards(self) -> None:
        """Finds a missing or cut shard from one listing. Other damage shows when the shard is read."""
        for unit in self.card.shards:
            stamps = (self.location / unit).stamps()
            for shard in self.shards(unit):
                size = stamps.get(shard.file.name, "").partition(" ")[0]
                if not size or not (shard.checksum or f"{size} ").startswith(f"{size} "):
                    raise DamagedFileError.of(shard.file, _MEND)

    def damaged_files(self) -> list[Location]:
        """Reads every file."""
        damaged = []
        for each in (self._file(self.card.samples_file), *(s for unit in UNITS for s in self.shards(unit))):
            try:
                each.read(columns=[] if each.checksum else None)
            except DamagedFileError:
                damaged.append(each.file)
        return damaged

    @cached_property
    def _index(self) -> "pd.DataFrame":
        table = self._file(self.card.samples_file).read().to_pandas()
        if self.card.format == 1:
            # These were the user's own column names then.
            table = table.rename(
                columns={name: f"user_{name}" for name in ("aliases", "landmarks", "is_tissue")}
            )
        return with_none(
            table.assign(**{name: value for name, value in _OPTIONAL.items() if name not in table})
        )

    def _file(self, path: str) -> ParquetFile:
        return ParquetFile(self.location / path, self.card.checksums.get(path))


def is_dataset(location: Location) -> bool:
    return (location / CARD).exists()


def open_dataset(folder: LocationLike) -> StoredDataset:
    """Open a dataset that has been ingested.

    Args:
        folder: The dataset, local or in a bucket.

    Returns:
        Its `card`, its `samples` as a DataFrame, and `read_pictures` for the pixels.

    Example:
        >>> dataset = mammo_ray.open_dataset("cbis")
        >>> dataset.samples["label"].value_counts()
    """
    location = Location.of(folder)
    location.require_reachable()
    if is_dataset(location):
        return StoredDataset(location, (location / CARD).read_record(Card))
    if (location / UNFINISHED).exists():
        raise UserError(f"The ingest into {location} has not finished. Run the same ingest command again.")
    state = f"has no {CARD}" if location.exists() else "does not exist"
    raise UserError(f"{location} is not a dataset: it {state}. Make one with `mammo-ray ingest`.")


def picture_column(unit: str) -> str:
    return "image_id" if unit == "image" else "sample_id"


def shard_path(unit: str, name: str) -> str:
    return f"{unit}/{name}.parquet"


def with_none(samples: "pd.DataFrame") -> "pd.DataFrame":
    """Missing text as None. pandas would give NaN, which is true and is no JSON."""
    gaps = [name for name in samples if samples[name].dtype.kind == "O" and samples[name].isna().any()]
    return samples.assign(**{n: samples[n].astype(object).where(samples[n].notna(), None) for n in gaps})


def picture_from_row(row: Mapping[str, Any]) -> Picture:
    pixels = np.frombuffer(row["pixels"], "<u2").reshape(row["height"], row["width"])
    frame = Frame(tuple(row["origin"]), tuple(row["step"])) if row.get("origin") else None
    sizes = row["spacing_mm"], row["lesion_width"], row["lesion_height"]
    return Picture(pixels, *sizes, row.get("pixel_aspect", 1), frame)


def row_from_picture(key: str, picture: Picture) -> dict[str, Any]:
    height, width = picture.pixels.shape
    return {
        "id": key,
        "height": height,
        "width": width,
        "pixels": picture.pixels.astype("<u2", copy=False).tobytes(),
        "spacing_mm": picture.spacing_mm,
        "pixel_aspect": picture.pixel_aspect,
        "origin": picture.frame and picture.frame.origin,
        "step": picture.frame and picture.frame.step,
        "lesion_width": picture.lesion_width,
        "lesion_height": picture.lesion_height,
    }
