"""A stage's inputs, prepared from stored shards and kept on the worker's disk for the length of a trial."""

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from mammo_ray.datasets.store import ParquetFile, picture_from_row
from mammo_ray.errors import NoRoomError
from mammo_ray.imaging.preparation import prepare
from mammo_ray.settings import Input
from mammo_ray.studies.cohort import Cohort, picture_name
from mammo_ray.studies.plan import Fit

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Source:
    """Shards and how to prepare them. Every fold and arm with the same source shares the work."""

    settings: Input
    shards: tuple[tuple[str, ParquetFile], ...]
    """Each with its dataset's pixel fingerprint."""


def source_of(fit: Fit, cohort: Cohort) -> Source:
    datasets = [cohort.datasets[name] for name in sorted(fit.partition.rows["dataset"].unique())]
    unit = fit.stage.input.unit
    shards = ((data.pixel_fingerprint(unit), shard) for data in datasets for shard in data.shards(unit))
    return Source(fit.stage.input, tuple(shards))


def prepare_shard(fingerprint: str, shard: ParquetFile, settings: Input) -> Iterator[pa.Table]:
    """Tables of `picture` and `pixels`, the bytes of a prepared uint16 picture."""
    for batch in shard.read().to_batches(_ROWS_AT_ONCE):
        rows = batch.to_pylist()
        names = [picture_name(fingerprint, row["id"]) for row in rows]
        pixels = [prepare(picture_from_row(row), settings).tobytes() for row in rows]
        yield pa.table({"picture": names, "pixels": pixels})


def require_room(pictures: int, shape: tuple[int, int]) -> None:
    needed, free = 2 * pictures * shape[0] * shape[1], shutil.disk_usage(tempfile.gettempdir()).free
    if needed > free:
        raise NoRoomError.of(
            tempfile.gettempdir(), f"needs {needed / 1e6:,.0f} MB and has {free / 1e6:,.0f} MB"
        )


class Spool:
    """Lets epochs draw samples in any order from data larger than memory or Ray's object store.

    The file has no name, so it goes with the process however that ends.
    """

    def __init__(self, tables: Iterable[pa.Table], wanted: Collection[str], shape: tuple[int, int]) -> None:
        self.places: dict[str, int] = {}
        self._shape = shape
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        require_room(len(wanted), shape)
        try:
            for table in tables:
                for picture, pixels in zip(table["picture"].to_pylist(), table["pixels"], strict=True):
                    if picture in wanted and picture not in self.places:
                        self.places[picture] = len(self.places)
                        self._file.write(pixels.as_buffer())
            self._file.flush()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise NoRoomError.of(tempfile.gettempdir(), "has filled up") from error
            raise
        if len(self.places) < len(wanted):
            raise RuntimeError(
                f"The shards lack {len(wanted) - len(self.places)} pictures that their card lists."
            )

    def __getitem__(self, places: np.ndarray, /) -> np.ndarray:
        batch = np.empty((len(places), *self._shape), np.uint16)
        for picture, place in zip(batch, places.tolist(), strict=True):
            os.preadv(self._file.fileno(), [picture.data], place * picture.nbytes)
        return batch
