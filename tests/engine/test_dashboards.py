"""What Tune, TensorBoard and the trackers show of a study, through real Ray."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from ray.tune import ExperimentAnalysis, ResultGrid

import mammo_ray
from benchmarks.bench import set_options

RATES = {"low": 1e-6, "high": 1e-2, "log": True}


def launch(data, out, changes, **variables):
    options = [f"--data={name}={place}" for name, place in data.items()] + set_options(changes)
    command = [sys.executable, "-m", "mammo_ray", "run", "demo", f"--out={out}", *options]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=600)


def tune_results(out):
    return ResultGrid(ExperimentAnalysis(out / "launches/0001/tune"))


@pytest.fixture(scope="module")
def search(phantom_data, tiny, tmp_path_factory):
    """Three candidates, cut after epochs 1 and 2 of 4, on a machine where Ray counts a card."""
    folder = tmp_path_factory.mktemp("search")
    changes = tiny | {"arms": ["control"], "max_folds": 1, "epochs": 4}
    changes |= {"search": {"trials": 3, "space": {"training.learning_rate": RATES}}}
    changes |= {"tracking.mlflow": (folder / "mlruns").as_uri()}
    variables = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "MLFLOW_ALLOW_FILE_STORE": "true"}
    done = launch(phantom_data, folder / "run", changes, **variables)
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(folder=folder, out=folder / "run", log=done.stderr)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_card_that_ray_counts_and_torch_cannot_use_leaves_the_study_to_the_cpu(search):
    assert "Training on the CPU, because torch cannot use this machine's card" in search.log
    assert [json.loads(file.read_text())["device"] for file in search.out.glob("fits/*/fit.json")] == ["cpu"]


def test_each_candidate_is_one_trial_with_its_settings_and_an_unbroken_curve(search):
    grid = tune_results(search.out)
    assert grid.num_errors == 0 and grid.num_terminated == 3
    curves = sorted(result.metrics_dataframe["training_iteration"].tolist() for result in grid)
    assert curves == [[1], [1, 2], [1, 2, 3, 4]]
    table = grid.get_dataframe()
    assert (
        table[["config/arm", "config/stage", "config/fold", "config/seed"]].to_numpy().tolist()
        == [["control", "mammograms", 0, 0]] * 3
    )
    assert table["config/training.learning_rate"].nunique() == 3
    for result in grid:
        events = b"".join(file.read_bytes() for file in Path(result.path).glob("events.out.*"))
        assert b"_hparams_" in events and b"training.learning_rate" in events


def test_the_run_keeps_every_candidate(search):
    kept = pd.DataFrame(json.loads((search.out / "run.json").read_text())["arms"]["control"]["candidates"])
    shown = {result.config["fit"]: result for result in tune_results(search.out)}
    assert sorted(kept["epochs"]) == [1, 2, 2] and kept["chosen"].sum() == 1
    for candidate in kept.itertuples():
        trial = shown[candidate.name]
        assert candidate.settings == {"training.learning_rate": trial.config["training.learning_rate"]}
        at_cut = trial.metrics_dataframe["validation_auc"][candidate.epochs - 1]
        assert candidate.validation_auc == pytest.approx(at_cut)
    assert "Every candidate of the search" in (search.out / "report.html").read_text()


def test_mlflow_gets_the_curves_and_no_patient(search):
    runs = [file.parents[1] for file in search.folder.glob("mlruns/*/*/metrics/validation_auc")]
    steps = [[line.split()[-1] for line in (run / "metrics/validation_auc").open()] for run in runs]
    assert sorted(steps) == [["1"], ["1", "2"], ["1", "2", "3", "4"]]
    assert all((run / "params/training.learning_rate").exists() for run in runs)
    files = [file for file in search.folder.glob("mlruns/**/*") if file.is_file()]
    assert [file for file in files if b"phantom-0" in file.read_bytes() or "artifacts" in file.parts] == []


def test_a_fit_that_runs_out_of_gpu_memory_is_an_error_with_advice_and_no_retry(
    phantom_data, tiny, stand_in, tmp_path
):
    changes = tiny | {"arms": ["control"], "max_folds": 1}
    done = launch(phantom_data, tmp_path / "run", changes, **stand_in("out-of-memory", tmp_path / "steps"))
    assert done.returncode == 1
    assert "control-mammograms-fold0: the GPU ran out of memory" in done.stderr
    assert "Lower training.batch_size" in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "steps").read_text() == "step\n"
    assert "CUDA out of memory" in (tmp_path / "run/launches/0001/ray.log").read_text()
    assert tune_results(tmp_path / "run").num_errors == 1


@pytest.mark.slow
def test_weights_and_biases_gets_settings_and_figures(phantom_data, tiny, tmp_path):
    changes = tiny | {"arms": ["control"], "max_folds": 1, "epochs": 2, "tracking.wandb": "mine"}
    done = launch(phantom_data, tmp_path / "run", changes, WANDB_MODE="offline", WANDB_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    (sent,) = [file.read_bytes() for file in tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert b"validation_auc" in sent and b"training.learning_rate" in sent and b"phantom-0" not in sent


def test_a_trackers_password_is_kept_out_of_the_run_folder(phantom_data, tmp_path):
    with pytest.raises(mammo_ray.UserError, match="MLFLOW_TRACKING_PASSWORD") as raised:
        mammo_ray.run("demo", phantom_data, tmp_path, {"tracking.mlflow": "http://me:secret@localhost"})
    assert "secret" not in str(raised.value)


def test_a_trackers_outage_does_not_end_the_study(capsys):
    from mammo_ray.engine.trackers import _Optional

    def away(**info):
        raise ConnectionError

    tracker = _Optional("mlflow", SimpleNamespace(on_trial_result=away))
    for _ in range(2):
        tracker.on_trial_result(result={})
    assert capsys.readouterr().err == "mlflow failed (ConnectionError); the run goes on without it.\n"
