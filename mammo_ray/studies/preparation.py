"""From stored shards to a stage's prepared pictures."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from mammo_ray.datasets.store import ParquetFile, picture_from_row
from mammo_ray.imaging.preparation import prepare
from mammo_ray.plugins import Plugin, offering
from mammo_ray.settings import Input
from mammo_ray.studies.cohort import Cohort, picture_name
from mammo_ray.studies.plan import Fit

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Preparation:
    """Shards and how to prepare them. Every fold and arm with the same preparation shares the work."""

    settings: Input
    shards: tuple[tuple[str, ParquetFile], ...]
    """Each with its dataset's pixel fingerprint."""
    task: str
    plugin: Plugin | None
    """None for a built-in task, so that the processes which prepare it need not import torch."""

    def tables(self, shard: int) -> Iterator[pa.Table]:
        """Of `picture` and `pixels`, the bytes of a prepared uint16 picture."""
        fingerprint, file = self.shards[shard]
        prepared = self.plugin.offers("task")[self.task].prepare if self.plugin else prepare
        for batch in file.read().to_batches(_ROWS_AT_ONCE):
            rows = batch.to_pylist()
            pixels = [prepared(picture_from_row(row), self.settings) for row in rows]
            if any(each.dtype != "uint16" or each.shape != self.settings.prepared_shape for each in pixels):
                raise ValueError(
                    f"The task {self.task} must prepare uint16 pixels of {self.settings.prepared_shape}."
                )
            names = [picture_name(fingerprint, row["id"]) for row in rows]
            yield pa.table({"picture": names, "pixels": [each.tobytes() for each in pixels]})


def preparation_of(fit: Fit, cohort: Cohort) -> Preparation:
    datasets = [cohort.datasets[name] for name in sorted(fit.partition.rows["dataset"].unique())]
    stage, unit = fit.stage, fit.stage.input.unit
    shards = tuple((data.pixel_fingerprint(unit), shard) for data in datasets for shard in data.shards(unit))
    return Preparation(stage.input, shards, stage.task, offering(fit.plugins, "task", stage.task))
