"""What earlier releases stored still opens. Each numbered folder was written by that format and never changes.

Each holds 12 phantom patients, one fold of `mstl`'s control arm on a tiny network, that run's model, and the scores
that the model gave. The run's report, logs and second copy of the model were removed.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mammo_ray
from mammo_ray.datasets.store import open_dataset
from mammo_ray.ingestion.phantoms import write_phantom_mammograms
from mammo_ray.settings import Stage
from mammo_ray.storage import Location
from mammo_ray.workflows.inspect import inspect
from mammo_ray.workflows.report import report

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(folder.name for folder in HERE.glob("[0-9]*")))
def sample(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "sample")


def test_the_dataset_opens_with_all_its_pictures(sample):
    dataset = open_dataset(sample / "dataset")
    assert (
        len(dataset.read_pictures("roi", dataset.samples["sample_id"])) == dataset.card.counts.samples == 24
    )
    assert len(dataset.read_pictures("image", dataset.samples["image_id"])) == 24
    described = inspect(sample / "dataset")
    assert "12 patients" in described and ("Ingest it again" in described) == (dataset.card.format == 1)


def test_the_model_gives_its_scores_and_knows_what_it_saw(sample):
    expected = pd.read_csv(sample / "scores.csv")
    scores = mammo_ray.load_model(sample / "model").predict(sample / "dataset")
    np.testing.assert_allclose(scores["score"], expected["score"], atol=1e-4)
    assert expected["score"].std() > 0.005
    assert scores["seen_in_training"].tolist() == expected["seen_in_training"].tolist()


def test_the_model_gives_the_same_scores_from_the_original_files(sample, tmp_path):
    manifest = write_phantom_mammograms(Location.of(tmp_path / "files"), 12)
    table, expected = pd.read_csv(manifest.path), pd.read_csv(sample / "scores.csv")
    table = table.assign(image=[tmp_path / "files" / image for image in table["image"]])
    for known_by in (table, table.drop(columns="patient_id")):
        scores = mammo_ray.load_model(sample / "model").predict(known_by)
        np.testing.assert_allclose(scores["score"], expected["score"], atol=1e-4)
        assert scores["seen_in_training"].tolist() == expected["seen_in_training"].tolist()


def test_the_run_gives_its_report_and_continues_without_training(sample, run_here):
    stored = json.loads((sample / "run/results.json").read_text())["arms"]["control"]["auc"]["mean"]
    assert f"{stored:.3f}" in report(sample / "run").read_bytes().decode()
    again = run_here(sample / "run/study.yaml", {"mammograms": sample / "dataset"}, sample / "run", {})
    assert (again.trials, again.results["arms"]["control"]["auc"]["mean"]) == ([], stored)


def test_no_default_has_changed_since_fits_were_named_without_them():
    pinned, now = json.loads((HERE / "stage-defaults.json").read_text()), Stage().model_dump(mode="json")
    for section, values in pinned.items():
        assert {key: now[section][key] for key in values} == values, "raise ARITHMETIC_VERSION"


@pytest.mark.parametrize(
    ("record", "opened"),
    [
        ("dataset/card.json", open_dataset),
        ("run/run.json", report),
        ("model/model.json", mammo_ray.load_model),
    ],
)
def test_a_newer_format_is_refused_by_name(sample, record, opened):
    file = sample / record
    file.write_text(json.dumps({"format": 99}))
    with pytest.raises(mammo_ray.UserError, match=rf"{file.name} has format 99.*Upgrade"):
        opened(file.parent)
