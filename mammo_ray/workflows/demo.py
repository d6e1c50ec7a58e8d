"""The whole staged study on generated phantoms."""

from mammo_ray.datasets.store import is_dataset
from mammo_ray.engine.session import ray_session
from mammo_ray.errors import UserError
from mammo_ray.ingestion.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location
from mammo_ray.workflows.finished_run import Run
from mammo_ray.workflows.ingest import ingest
from mammo_ray.workflows.run import run

_PATIENTS = 120


def demo(out: Location) -> Run:
    if {child.name for child in out.children()} - {"phantoms", "mammograms", "cells", "run"}:
        raise UserError(f"{out} holds other files. Give --out a new or empty folder.")
    mammograms, cells = out / "mammograms", out / "cells"
    with ray_session([out]):
        if not is_dataset(mammograms):
            manifest = write_phantom_mammograms(out / "phantoms/mammograms", _PATIENTS)
            ingest("manifest", manifest, mammograms, phantom=True)
        if not is_dataset(cells):
            ingest("cells", write_phantom_cells(out / "phantoms/cells"), cells, phantom=True)
        return run("demo", {"mammograms": mammograms.uri, "cells": cells.uri}, (out / "run").uri)
