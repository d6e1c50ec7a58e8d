"""Writing pictures in batches. Each batch leaves a receipt, so an ingest that stops can continue."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict

from mammo_ray.datasets.store import FORMAT, UNFINISHED, row_from_picture, shard_path
from mammo_ray.errors import UserError
from mammo_ray.imaging.breast import FINEST_MM
from mammo_ray.imaging.lesion import MOST_PIXELS, Box
from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.scan import ImageError
from mammo_ray.ingestion.cases import Case, for_each_file
from mammo_ray.ingestion.extraction import Lesion, extract
from mammo_ray.ingestion.problems import Problem
from mammo_ray.naming import digest
from mammo_ray.storage import Location, Record, checksum_of, record_bytes

# Of pixels before compression. Small data gets smaller shards, so that many workers can share it.
_SHARD_BYTES, _LEAST_SHARD_BYTES, _LEAST_SHARDS = 64 * 2**20, 2**20, 32
_ROW_GROUP_BYTES = 8 * 2**20
_POINTS = pa.list_(pa.float64())
_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        ("pixels", pa.binary()),
        ("spacing_mm", pa.float64()),
        ("pixel_aspect", pa.float64()),
        ("origin", _POINTS),
        ("step", _POINTS),
        ("lesion_width", pa.float64()),
        ("lesion_height", pa.float64()),
        ("outline", pa.binary()),
        (
            "lesions",
            pa.list_(pa.struct([("sample_id", pa.string()), ("box", _POINTS), ("outline", _POINTS)])),
        ),
    ]
)
_BYTE_COLUMNS = ("signature", "landmarks")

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
    def blamed(self) -> list[str]:
        """The rows or file to blame for a failure."""

    @property
    def stored_bytes(self) -> float:
        """About how much its pictures take before compression."""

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
    def blamed(self) -> list[str]:
        return [entry.where for entry in self.case.entries]

    @property
    def stored_bytes(self) -> float:
        header = self.case.header
        spacing = header.spacing_mm or self.case.spacing_mm or (FINEST_MM, FINEST_MM)
        source = header.width * header.height
        lesions = sum(bool(entry.position) for entry in self.case.entries) * min(source, MOST_PIXELS**2)
        return 2 * (source * np.minimum(1, np.divide(spacing, FINEST_MM)).prod() + lesions)

    def produce(self) -> tuple[Pictures, dict[str, Any]]:
        found = extract(self.case)
        marks = [{"sample_id": key, **_marked(lesion, found.breast)} for key, lesion in found.lesions.items()]
        breast = row_from_picture(self.case.image_id, found.breast) | {"lesions": marks}
        windows = []
        for key, lesion in found.lesions.items():
            outline = _marked(lesion, lesion.picture)["outline"]
            packed = outline and np.array(outline, "<f4").tobytes()
            windows.append(row_from_picture(key, lesion.picture) | {"outline": packed})
        return {"image": [breast], "roi": windows}, found.measured


class Receipt(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    shard: str
    checksums: dict[str, str]
    """By unit."""
    measured: dict[str, dict[str, Any]]
    """By job key, with bytes in hexadecimal."""
    digests: dict[str, dict[str, str]]
    """By unit and id, of each picture."""

    def facts(self, key: str) -> dict[str, Any]:
        facts = self.measured[key]
        return facts | {name: bytes.fromhex(facts[name]) for name in _BYTE_COLUMNS if name in facts}


def job_key(*parts: object) -> str:
    # The 1 keeps the keys, and so the requests, that format 1 stored.
    return digest(1, parts)


def stamps_of(files: Sequence[Location]) -> dict[Location, str]:
    listings: dict[Location, Any] = for_each_file(Location.stamps, (file.parent for file in files))
    return {file: listings[file.parent].get(file.name, "") for file in files}


def batches_of(jobs: Sequence[Job]) -> list[list[Job]]:
    """Each becomes one shard of each unit."""
    sizes = [job.stored_bytes for job in jobs]
    target = np.clip(sum(sizes) / _LEAST_SHARDS, _LEAST_SHARD_BYTES, _SHARD_BYTES)
    batches = defaultdict(list)
    for job, start in zip(jobs, np.cumsum(sizes) - sizes, strict=True):
        batches[start // target].append(job)
    return list(batches.values())


def write_batch(dataset: Location, jobs: Sequence[Job]) -> tuple[Receipt, list[Problem]]:
    """Write the shards of the jobs that succeed, then their receipt. Repeating it changes nothing."""
    rows: Pictures = defaultdict(list)
    measured, problems = {}, []
    for job in jobs:
        try:
            pictures, facts = job.produce()
        except ImageError as error:
            problems += [Problem.of_file(where, error) for where in job.blamed]
            continue
        for unit, new in pictures.items():
            rows[unit] += new
        measured[job.key] = facts | {name: facts[name].hex() for name in _BYTE_COLUMNS if name in facts}
    shard, checksums, digests = digest(FORMAT, *measured), {}, {}
    for unit in (unit for unit in rows if rows[unit]):
        data = _parquet(rows[unit])
        (dataset / shard_path(unit, shard)).write_bytes(data)
        checksums[unit], digests[unit] = checksum_of(data), {row["id"]: _digest(row) for row in rows[unit]}
    receipt = Receipt(shard=shard, checksums=checksums, measured=measured, digests=digests)
    if measured:
        (dataset / f"{UNFINISHED}/{shard}.receipt").write_bytes(record_bytes(receipt))
    return receipt, problems


def usable_receipts(dataset: Location, keys: set[str]) -> list[Receipt]:
    """Receipts of earlier attempts whose shards are sound and hold only pictures still wanted, each once."""

    def sound(file: Location) -> Receipt | None:
        with suppress(UserError):
            receipt = file.read_record(Receipt)
            for unit, checksum in receipt.checksums.items():
                (dataset / shard_path(unit, receipt.shard)).read_checked(checksum, "")
            return receipt
        return None

    files = [file for file in (dataset / UNFINISHED).children() if file.name.endswith(".receipt")]
    usable, wanted = [], set(keys)
    for receipt in for_each_file(sound, files).values():
        if isinstance(receipt, Receipt) and wanted.issuperset(receipt.measured):
            usable.append(receipt)
            wanted -= receipt.measured.keys()
    return usable


def _marked(lesion: Lesion, picture: Picture) -> dict[str, Any]:
    """The lesion's box and outline in the picture's own pixels."""
    assert picture.frame
    outline = None if lesion.outline is None else picture.frame.to_stored(lesion.outline).ravel().tolist()
    return {"box": list(Box.between(picture.frame.to_stored(lesion.box.corners))), "outline": outline}


def _digest(row: dict[str, Any]) -> str:
    """Of what preparation reads. A breast's marks are not part of it."""
    sizes = [row[name] for name in ("height", "spacing_mm", "pixel_aspect", "lesion_width", "lesion_height")]
    return digest(hashlib.sha256(row["pixels"]).hexdigest(), sizes)


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    output = io.BytesIO()
    table = pa.Table.from_pylist(rows, _SCHEMA)
    pq.write_table(
        table,
        output,
        row_group_size=max(1, _ROW_GROUP_BYTES * len(table) // table.nbytes),
        compression="zstd",
        compression_level=1,
        use_dictionary=False,
        write_statistics=["id"],
    )
    return output.getvalue()
