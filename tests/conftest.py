import os
import re
import runpy
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_OFFLINE"] = "1"

TINY = {
    "network.backbone": "test_resnet",
    "network.pretrained": False,
    "input.size": 32,
    "network.frozen_layers": 0,
    "training.passes": 1,
    "training.learning_rate": 0.003,
    "evaluation.resamples": 100,
}


@pytest.fixture(scope="session")
def tiny():
    """Changes that make any preset train in a moment."""
    return TINY


@pytest.fixture(scope="session")
def stand_in():
    """The environment in which Ray's workers play an act of stand_ins/sitecustomize.py."""
    folder = str(Path(__file__).parent / "stand_ins")
    return lambda act, log: {"PYTHONPATH": folder, "STAND_IN": act, "STAND_IN_LOG": str(log)}


@pytest.fixture(scope="session")
def phantom_data(tmp_path_factory):
    """`--data` for 47 patients, a count that no batch size, fold count or worker count here divides."""
    folder = tmp_path_factory.mktemp("phantoms")
    manifest = write_phantom_mammograms(Location.of(folder / "files"), 47)
    build_here("manifest", manifest, folder / "mammograms", phantom=True)
    build_here("cells", write_phantom_cells(Location.of(folder / "fields")), folder / "cells", phantom=True)
    return {"mammograms": folder / "mammograms", "cells": folder / "cells"}


@pytest.fixture(scope="session")
def phantom_manifest(phantom_data):
    return phantom_data["mammograms"].parent / "files/manifest.csv"


@pytest.fixture(scope="session")
def textured(tmp_path_factory):
    """Builds a dataset whose images show only who the patient is. Labels alternate, whatever the picture."""

    def build(patients, images=2, first=0, columns=lambda patient, image: {}, **options):
        folder = tmp_path_factory.mktemp("textured")
        rows = []
        for patient in range(first, first + patients):
            rng = np.random.default_rng(patient)
            signature = cv2.resize(rng.uniform(0.3, 0.9, (4, 4)), (64, 64), interpolation=cv2.INTER_CUBIC)
            for image in range(images):
                name = f"{patient}-{image}.png"
                pixels = (signature + rng.normal(0, 0.02, (64, 64))).clip(0.1, 1)
                cv2.imwrite(folder / name, np.pad(pixels * 255, 4).astype(np.uint8))
                row = {"image": name, "patient_id": f"T{patient}", "label": patient % 2}
                rows.append(row | {"x": 21, "y": 21, "w": 30, "h": 30} | columns(patient, image))
        pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
        build_here("manifest", folder / "manifest.csv", folder / f"from{first}", **options)
        return folder / f"from{first}"

    return build


@pytest.fixture(scope="session")
def run_here():
    """`mammo_ray.run` with its trials run in this process, which spares the seconds that Ray needs for each.

    The result has the `trials` that ran and its folder as a `path`. tests/engine covers the route through Ray.
    """
    from types import SimpleNamespace
    from unittest import mock

    import torch

    from benchmarks.without_ray import trials_run_here
    from mammo_ray.workflows import run as workflow

    torch.set_num_threads(1)

    def run(study, data, out, changes):
        # Drawing the figures takes longer than these fits; the report has its own tests.
        with (
            trials_run_here() as trials,
            mock.patch("mammo_ray.workflows.publishing.render_report", return_value={}),
        ):
            done = workflow.run(study, data, out, changes)
        predictions = pd.read_parquet(Path(out, "predictions.parquet"))
        return SimpleNamespace(results=done.results, trials=trials, path=Path(out), predictions=predictions)

    return run


@pytest.fixture(scope="session")
def spoil():
    """Leaves a file `zeroed` in its middle, `truncated` or `deleted`. Other links to it stay sound."""

    def damage(file, kind):
        data, half = file.read_bytes(), file.stat().st_size // 2
        file.unlink()
        if kind != "deleted":
            file.write_bytes(data[:half] + (bytes(512) + data[half + 512 :] if kind == "zeroed" else b""))

    return damage


@pytest.fixture
def manuals_files(tmp_path):
    """A folder with the plug-ins and the study of docs/extending.md, and a nested, prefixed checkpoint."""
    import torch

    page, folder = (Path(__file__).parents[1] / "docs/extending.md").read_text(), tmp_path / "ideas"
    folder.mkdir()
    blocks = re.findall(r"```(?:python|yaml)\n(.*?)```", page, re.DOTALL)
    for name, text in zip(("my_ideas.py", "mine.yaml", "width.py"), blocks, strict=True):
        (folder / name).write_text(text)
    torch.manual_seed(7)
    weights = runpy.run_path(folder / "my_ideas.py")["three_layers"]().state_dict()
    nested = {f"image_encoder.{name}": value for name, value in weights.items()}
    torch.save({"epoch": 3, "model": nested | {"text_encoder.weight": torch.ones(2)}}, folder / "encoder.pt")
    return folder
