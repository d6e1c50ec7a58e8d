"""From files to a stored dataset."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import pandas as pd

from mammo_ray.datasets.store import StoredDataset
from mammo_ray.ingestion import formats
from mammo_ray.ingestion.building import build
from mammo_ray.process import environment
from mammo_ray.storage import Location, LocationLike


@environment()
def ingest(
    format: str, source: LocationLike | pd.DataFrame, dataset: LocationLike, **options: Any
) -> StoredDataset:
    """Read a manifest, a collection's download or a folder of cell lines into a new dataset.

    After a fault or an interruption the same call continues. On a finished dataset it mends any damage.

    Args:
        format: `manifest`, `cells`, `dicom`, `cbis-ddsm`, `ddsm`, `inbreast`, `mias` or `folders`.
        source: The manifest or the folder. A manifest may be a DataFrame, whose paths count from the current folder.
        dataset: A new folder, local or in a bucket.
        **options: The command line's options, such as `skip_bad=True`, with `source_name` for `--source`.

    Returns:
        The dataset, as `open_dataset` gives it.

    Example:
        >>> dataset = mammo_ray.ingest("manifest", "manifest.csv", "cbis")
        >>> dataset.card.counts.patients
    """
    shared = [Location.of("." if isinstance(source, pd.DataFrame) else source), Location.of(dataset)]
    with ExitStack() as session:

        def on_ray(function: Callable[[Any], Any], batches: Sequence[Any], title: str) -> Iterable[Any]:
            # Ray starts with the first batches: a faulty table or a finished dataset is answered without it.
            from mammo_ray.engine.ingestion import map_batches
            from mammo_ray.engine.session import ray_session

            session.enter_context(ray_session(shared=shared))
            return map_batches(function, batches, title)

        return build(format, source, dataset, on_ray, lambda text: print(text, file=sys.stderr), **options)


def write_manifest(format: str, source: LocationLike, manifest: LocationLike, **options: Any) -> str:
    """Write a download's rows as a manifest, to edit and then ingest. Returns what to tell the user."""
    file = Location.of(manifest)
    missing = formats.write_manifest(format, Location.of(source), file, **options)
    others = f"\nWithout a row: {len(missing):,}, listed in {formats.left_out_file(file)}" if missing else ""
    return f"Manifest: {file}{others}"
