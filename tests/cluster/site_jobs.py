"""Small studies for a `Site`, and what to ask of their run folders."""

import json

import pandas as pd
from loopback_site import BUCKET

from benchmarks.bench import set_options
from mammo_ray.storage import Location

DATA = {name: BUCKET / f"datasets/{name}" for name in ("mammograms", "cells")}
SMALL = {
    "network.backbone": "test_resnet",
    "network.pretrained": False,
    "input.size": 32,
    "evaluation.resamples": 100,
    "max_folds": 1,
    "epochs": 2,
    "training.passes": 1,
    "resources.threads": 1,
}
ONE_FIT = SMALL | {"arms": ["control"]}


def options(out, changes, data=DATA):
    given = [f"--data={name}={place}" for name, place in data.items()]
    return [*given, f"--out={out}", *set_options(changes)]


def submit(site, out, changes, data=DATA):
    return site.submit("--", "python", "jobs/mstl.py", *options(out, changes, data))


def finish(site, job):
    status, log = site.outcome(job)
    assert status == 0, log
    return log


def fit_records(site, out):
    files = [file for file in site.call(Location.files, out / "fits") if file.name == "fit.json"]
    return {file.parent.name: json.loads(site.call(Location.read_bytes, file)) for file in files}


def scored_once(site, out) -> pd.DataFrame:
    """A run's test predictions, having checked that each arm scored each test sample once."""
    predictions, splits = (
        site.call(Location.read_table, out / f"{name}.parquet").query("role == 'test'")
        for name in ("predictions", "splits")
    )
    assert len(predictions)
    for _, rows in predictions.groupby("arm"):
        assert sorted(rows["sample_id"]) == sorted(splits["sample_id"])
    return predictions
