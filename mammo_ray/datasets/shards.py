"""Writing pictures in batches. Each batch leaves a receipt, so an ingest that stops can continue."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict

from mammo_ray.datasets.cases import Case, for_each_file
from mammo_ray.datasets.extraction import extract
from mammo_ray.datasets.problems import Problem
from mammo_ray.datasets.store import UNFINISHED, row_from_picture, shard_file
from mammo_ray.imaging.scan import ImageError
from mammo_ray.naming import digest
from mammo_ray.storage import Location, Record, record_bytes

# Raise this when the same file would give other pixels, so that no ingest mixes old shards with new.
_EXTRACTION_VERSION = 1
_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("pixels", pa.binary()),
        ("spacing_mm", pa.float64()),
        ("lesion_width", pa.float64()),
        ("lesion_height", pa.float64()),
        ("outline", pa.binary()),
    ]
)

Mapper = Callable[[Callable[[Any], Any], Sequence[Any], str], Iterable[Any]]
"""Applies a function to batches, given a title for its progress, and yields the results in any order."""
Pictures = dict[str, list[dict[str, Any]]]
"""Shard rows by unit."""


class Job(Protocol):
    """The pictures to be cut from one file."""

    @property
    def key(self) -> str:
        """Changes whenever the pictures would."""

    @property
    def places(self) -> list[str]:
        """The rows or file to blame for a failure."""

    def produce(self) -> tuple[Pictures, dict[str, Any]]:
        """The pictures, and the columns of a sample that come from the file."""


@dataclass(frozen=True)
class CaseJob:
    case: Case
    key: str

    @classmethod
    def of(cls, case: Case, stamps: dict[Location, str]) -> "CaseJob":
        # Labels and patient ids are not part of it: correcting them decodes nothing again.
        lesions = [(entry.sample_id, entry.position) for entry in case.entries]
        files = [(file, stamps[file]) for file in case.files]
        return cls(case, job_key(case.image_id, case.spacing_mm, lesions, files))

    @property
    def places(self) -> list[str]:
        return [entry.where for entry in self.case.entries]

    def produce(self) -> tuple[Pictures, dict[str, Any]]:
        found = extract(self.case)
        lesions = [
            row_from_picture(key, picture, found.outlines[key]) for key, picture in found.lesions.items()
        ]
        return {"image": [row_from_picture(self.case.image_id, found.breast)], "roi": lesions}, found.measured


class Receipt(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    shard: str
    units: list[str]
    measured: dict[str, dict[str, Any]]
    """By job key; with the signature in hexadecimal, and a `digest` of the job's pictures."""


def job_key(*parts: object) -> str:
    return digest(_EXTRACTION_VERSION, parts)


def stamps_of(files: Sequence[Location]) -> dict[Location, str]:
    listings: dict[Location, Any] = for_each_file(Location.stamps, (file.parent for file in files))
    return {file: listings[file.parent].get(file.name, "") for file in files}


def batches_of(items: Sequence[Any]) -> list[Sequence[Any]]:
    """Small enough that workers finish together and memory stays flat; large enough to make few files."""
    size = min(8, max(4, len(items) // 64))
    return [items[start : start + size] for start in range(0, len(items), size)]


def write_batch(dataset: Location, jobs: Sequence[Job]) -> tuple[Receipt, list[Problem]]:
    """Write the shards of the jobs that succeed, then their receipt. Repeating it changes nothing."""
    rows: Pictures = defaultdict(list)
    measured, problems = {}, []
    for job in jobs:
        try:
            pictures, facts = job.produce()
        except ImageError as error:
            problems += [Problem.of_file(place, error) for place in job.places]
            continue
        content = hashlib.sha256()
        for unit, new in pictures.items():
            rows[unit] += new
            for row in new:
                content.update(row["pixels"])
                content.update(
                    repr([row[name] for name in _SCHEMA.names if name not in ("id", "pixels")]).encode()
                )
        measured[job.key] = facts | {
            "signature": facts["signature"].hex(),
            "digest": content.hexdigest()[:32],
        }
    receipt = Receipt(shard=digest(*measured), units=[unit for unit in rows if rows[unit]], measured=measured)
    for unit in receipt.units:
        shard_file(dataset, unit, receipt.shard).write_bytes(_parquet(rows[unit]))
    if measured:
        (dataset / f"{UNFINISHED}/{receipt.shard}.receipt").write_bytes(record_bytes(receipt))
    return receipt, problems


def usable_receipts(dataset: Location, keys: set[str]) -> list[Receipt]:
    """Receipts of earlier attempts whose shards hold only pictures that are still wanted, each once."""
    files = [file for file in (dataset / UNFINISHED).children() if file.name.endswith(".receipt")]
    present = {unit: set((dataset / unit).stamps()) for unit in ("image", "roi", "cell")}
    usable, wanted = [], set(keys)
    for receipt in for_each_file(lambda file: file.read_record(Receipt), files).values():
        if (
            isinstance(receipt, Receipt)
            and wanted.issuperset(receipt.measured)
            and all(shard_file(dataset, unit, receipt.shard).name in present[unit] for unit in receipt.units)
        ):
            usable.append(receipt)
            wanted -= receipt.measured.keys()
    return usable


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    output = io.BytesIO()
    table = pa.Table.from_pylist(rows, _SCHEMA)
    pq.write_table(table, output, compression="zstd", use_dictionary=False, write_statistics=["id"])
    return output.getvalue()
