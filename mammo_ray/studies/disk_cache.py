"""Prepared pictures, kept on the worker's disk for the length of a trial."""

import errno
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from mammo_ray.errors import NoRoomError


def require_room(pictures: int, shape: tuple[int, int]) -> None:
    needed, free = 2 * pictures * shape[0] * shape[1], shutil.disk_usage(tempfile.gettempdir()).free
    if needed > free:
        raise NoRoomError.of(
            tempfile.gettempdir(), f"needs {needed / 1e6:,.0f} MB and has {free / 1e6:,.0f} MB"
        )


class DiskCache:
    """Lets epochs draw samples in any order from data larger than memory or Ray's object store.

    The file has no name, so it goes with the process however that ends.
    """

    def __init__(self, tables: Iterable[pa.Table], wanted: Collection[str], shape: tuple[int, int]) -> None:
        self._offsets: dict[str, int] = {}
        self._shape = shape
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        require_room(len(wanted), shape)
        try:
            for table in tables:
                for picture, pixels in zip(table["picture"].to_pylist(), table["pixels"], strict=True):
                    if picture in wanted and picture not in self._offsets:
                        self._offsets[picture] = self._file.tell()
                        self._file.write(pixels.as_buffer())
            self._file.flush()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise NoRoomError.of(tempfile.gettempdir(), "has filled up") from error
            raise
        if len(self._offsets) < len(wanted):
            raise RuntimeError(
                f"The shards lack {len(wanted) - len(self._offsets)} pictures that their card lists."
            )

    def __getitem__(self, pictures: np.ndarray, /) -> np.ndarray:
        batch = np.empty((len(pictures), *self._shape), np.uint16)
        for pixels, picture in zip(batch, pictures, strict=True):
            os.preadv(self._file.fileno(), [pixels.data], self._offsets[picture])
        return batch
