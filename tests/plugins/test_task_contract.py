"""What every task must do, built in or plugged in, and what the settings for rare cancers must keep."""

import numpy as np
import pandas as pd
import pytest

import mammo_ray
from mammo_ray.evaluation.calibration import fit_calibration
from mammo_ray.ingestion.building import build_here
from mammo_ray.settings import Stage
from mammo_ray.storage import Location
from mammo_ray.studies.fit_store import FitStore
from mammo_ray.studies.loading import changed_stage
from mammo_ray.tasks.registry import TASKS, build_task


@pytest.mark.parametrize("task", [*TASKS, "with_width"])
def test_a_task_learns_resumes_and_reproduces_its_scores(
    task, run_here, phantom_data, phantom_manifest, manuals_files, tiny, tmp_path, monkeypatch
):
    plugins, data = [manuals_files / "width.py"], {"mammograms": phantom_data["mammograms"]}
    changes = tiny | {"task": task, "plugins": plugins, "epochs": 12, "max_folds": 1, "split.folds": 3}
    changes |= {"resources.checkpoint_seconds": 0, "training.batch_size": 8, "input.normalise": "imagenet"}
    whole = run_here("recommended", data, tmp_path / "whole", changes)
    assert whole.results["arms"]["recommended"]["auc"]["mean"] > 0.9

    save, saved = FitStore.save_checkpoint, []

    def save_and_stop_once(store, fit, attempt, epoch, data):
        save(store, fit, attempt, epoch, data)
        saved.append(epoch)
        if len(saved) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(FitStore, "save_checkpoint", save_and_stop_once)
    with pytest.raises(KeyboardInterrupt):
        run_here("recommended", data, tmp_path / "resumed", changes)
    resumed = run_here("recommended", data, tmp_path / "resumed", changes)
    assert saved == list(range(1, 12))
    pd.testing.assert_frame_equal(resumed.predictions, whole.predictions)

    model = mammo_ray.load_model(whole.path / "models/recommended", plugins)
    scores, tested = (
        rows.set_index("sample_id")["score"] for rows in (model.predict(phantom_manifest), whole.predictions)
    )
    np.testing.assert_allclose(scores[tested.index], tested, atol=1e-5)


@pytest.fixture(scope="module")
def rare(textured):
    """One patient in six is malignant, and the pictures do not tell which."""
    return textured(180, images=1, columns=lambda patient, image: {"label": int(patient % 6 == 0)})


@pytest.mark.parametrize(
    "remedy",
    [{"training.sampling": "balanced"}, {"training.class_weights": "balanced", "training.loss": "focal"}],
    ids=["sampling", "weights"],
)
def test_scores_keep_the_true_prevalence_when_the_classes_are_reweighted(
    run_here, rare, tiny, tmp_path, remedy
):
    changes = (
        tiny | remedy | {"arms": ["control"], "epochs": 3, "max_folds": 1, "training.learning_rate": 0.01}
    )
    run = run_here("demo", {"mammograms": rare}, tmp_path, changes)
    outputs = FitStore(Location.of(tmp_path)).outputs(run.trials[0].fits[0])
    assert np.mean(1 / (1 + np.exp(outputs[:, 0] - outputs[:, 1]))) > 0.3
    assert run.predictions["score"].mean() == pytest.approx(1 / 6, abs=0.06)


def test_without_enough_cases_to_calibrate_the_known_shift_is_removed():
    task = build_task(changed_stage(Stage(), {"training.sampling": "balanced"}), class_counts=(98, 2))
    calibration = fit_calibration([0.1, -0.1], [1, 0], task.log_odds_bias)
    assert calibration.apply(np.zeros(1)) == pytest.approx(0.02) and not calibration.fitted


def test_a_dataframe_ingests_as_its_manifest(phantom_manifest, tmp_path, monkeypatch):
    monkeypatch.chdir(phantom_manifest.parent)
    samples = build_here("manifest", pd.read_csv(phantom_manifest), tmp_path / "data").samples
    pd.testing.assert_frame_equal(
        samples, mammo_ray.open_dataset(phantom_manifest.parents[1] / "mammograms").samples
    )
