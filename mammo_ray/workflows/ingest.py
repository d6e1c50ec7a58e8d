"""From files to a stored dataset."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from mammo_ray.datasets import formats
from mammo_ray.datasets.building import build
from mammo_ray.datasets.store import StoredDataset
from mammo_ray.storage import Location, Place


def ingest(format: str, source: Place, dataset: Place, **options: Any) -> StoredDataset:
    """Read a manifest, a collection's download or a folder of cell lines into a new dataset.

    `options` are the fields of `datasets.listing.Options`. After a fault or an interruption the same call
    continues; on a finished dataset it does nothing.
    """
    shared = [Location.of(source), Location.of(dataset)]
    with ExitStack() as session:

        def on_ray(function: Callable[[Any], Any], batches: Sequence[Any], title: str) -> Iterable[Any]:
            # Ray starts with the first batches: a faulty table or a finished dataset is answered without it.
            from mammo_ray.engine.ingestion import map_batches
            from mammo_ray.engine.session import ray_session

            session.enter_context(ray_session(shared=shared))
            return map_batches(function, batches, title)

        return build(format, source, dataset, on_ray, lambda text: print(text, file=sys.stderr), **options)


def write_manifest(format: str, source: Place, manifest: Place, **options: Any) -> str:
    """Write a download's rows as a manifest, to edit and then ingest. Returns what to tell the user."""
    file = Location.of(manifest)
    missing = formats.write_manifest(format, Location.of(source), file, **options)
    others = f"\nWithout a row: {len(missing):,}, listed in {formats.left_out_file(file)}" if missing else ""
    return f"Manifest: {file}{others}"
