import json

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import mammo_ray
from mammo_ray.errors import UserError
from mammo_ray.storage import Location
from mammo_ray.studies.fit_store import FitStore


def labels(run):
    return [trial.label for trial in run.trials]


def mean_auc(run, arm):
    return run.results["arms"][arm]["auc"]["mean"]


@pytest.fixture
def quick(tiny):
    return tiny | {"epochs": 1, "max_folds": 2}


def test_a_fit_learns_a_planted_signal(run_here, phantom_data, tmp_path):
    run = run_here("demo", phantom_data, tmp_path, {"arms": ["control"], "evaluation.resamples": 100})
    assert mean_auc(run, "control") > 0.9


def test_patient_signatures_fool_a_split_by_image_but_not_ours(run_here, textured, tiny, tmp_path):
    data = {"mammograms": textured(patients=60, images=6)}
    recipe = tiny | {"epochs": 12, "augment": {}, "input.clahe_clip": None, "split.folds": 3}
    leaky = run_here(
        "leakage", data, tmp_path / "a", recipe | {"arms": ["by-image"], "arms.by-image.leak.copies": 1}
    )
    ours = run_here("demo", data, tmp_path / "b", {"arms": ["control"]} | recipe)
    assert mean_auc(leaky, "by-image") > 0.8
    assert 0.35 < mean_auc(ours, "control") < 0.65
    assert not (leaky.path / "models").exists()
    assert set(leaky.predictions["scheme"]) == {"image"}


def test_copies_leak_even_shuffled_labels(run_here, textured, tiny, tmp_path):
    changes = tiny | {"epochs": 20, "max_folds": 1, "arms": ["by-copy-shuffled", "by-patient-shuffled"]}
    data = {"mammograms": textured(patients=40)}
    run = run_here(
        "leakage",
        data,
        tmp_path,
        changes | {"augment.flip_horizontal": False, "split": {"folds": 2, "validation": 0.2}},
    )
    assert mean_auc(run, "by-copy-shuffled") > 0.85 > mean_auc(run, "by-patient-shuffled")
    true = run.predictions["patient_id"].str[1:].astype(int) % 2
    assert 0.3 < (run.predictions["label"] == true).mean() < 0.7
    sides = pd.read_parquet(run.path / "splits.parquet").groupby(["scheme", "patient"])["role"].nunique()
    assert (sides["patient"].max(), sides["copy"].max()) == (1, 3)


def test_the_mammogram_stage_starts_from_the_cell_stages_weights(run_here, phantom_data, quick, tmp_path):
    run = run_here("demo", phantom_data, tmp_path, quick | {"stages.mammograms.training.learning_rate": 1e-9})
    store = FitStore(Location.of(tmp_path))
    first_layer = {
        trial.label: load_file(store.weights(trial.fits[0], "backbone").path)["model.layer1.0.conv1.weight"]
        for trial in run.trials
    }
    cells = first_layer.pop("mstl-cells-shared")
    inherits = {label: torch.allclose(weights, cells, atol=1e-6) for label, weights in first_layer.items()}
    assert inherits == {
        f"{arm}-mammograms-fold{n}": arm == "mstl" for arm in ("mstl", "control") for n in (0, 1)
    }


def test_only_what_depends_on_a_change_is_trained_again(run_here, phantom_data, quick, tmp_path):
    def launch(changes):
        return run_here("demo", phantom_data, tmp_path, quick | changes)

    def fits():
        return len(list(tmp_path.glob("fits/*/fit.json")))

    first = launch({})
    assert labels(first).count("mstl-cells-shared") == 1
    assert fits() == 5
    again = launch({"evaluation.threshold": 0.4, "resources.threads": 2})
    assert labels(again) == []
    assert again.predictions["score"].equals(first.predictions["score"])
    assert labels(run_here(tmp_path / "study.yaml", {}, tmp_path, {})) == []
    assert labels(launch({"max_folds": 3})) == ["mstl-mammograms-fold2", "control-mammograms-fold2"]
    assert all(label.startswith("mstl") for label in labels(launch({"stages.cells.training.epochs": 2})))
    assert fits() == 10
    assert not any("cells" in label for label in labels(launch({"stages.mammograms.network.dropout": 0.3})))
    assert fits() == 14

    more_views = launch({"stages.mammograms.test_views": 2})
    assert fits() == 14
    assert not more_views.predictions["score"].equals(first.predictions["score"])
    assert sorted(folder.name for folder in tmp_path.glob("models/mstl/fold-*")) == ["fold-0", "fold-1"]


def test_cbam_arms_share_one_trial_for_each_fold(run_here, phantom_data, tiny, tmp_path):
    data = {"mammograms": phantom_data["mammograms"]}
    run = run_here("cbam", data, tmp_path, tiny | {"epochs": 1, "max_folds": 1, "split": {"folds": 3}})
    assert labels(run) == ["none+channel+spatial+both-mammograms-fold0"]
    assert run.predictions.groupby("arm")["score"].sum().nunique() == 4


def test_the_patch_stage_is_fitted_for_each_fold_and_external_is_only_scored(
    run_here, phantom_data, textured, quick, tmp_path
):
    run = run_here("mstl-vs-patch", phantom_data | {"external": textured(12)}, tmp_path, quick)
    assert {"patch-patches-fold0", "patch-patches-fold1", "mstl-resnet-cells-shared"} < set(labels(run))
    for trial in run.trials:
        assert not trial.fits[0].partition.learning["patient_id"].str.match(r"T\d").any()
    external = run.predictions.query("role == 'external'")
    assert external.groupby(["arm", "fold"]).size().tolist() == [24] * 4
    assert run.results["arms"]["patch"]["external"]


def test_a_mix_is_split_within_each_source_and_seeds_repeat_it(
    run_here, phantom_data, textured, quick, tmp_path
):
    data = {"mammograms": [phantom_data["mammograms"], textured(18)]}
    run = run_here("demo", data, tmp_path, quick | {"arms": ["control"], "seeds": 2})
    tested = run.predictions.query("role == 'test' and dataset == 'from0'")
    assert tested.groupby(["seed", "fold", "label"])["patient"].nunique().tolist() == [3] * 8
    assert tested.groupby("seed")["score"].sum().nunique() == 2


def test_a_diverged_stage_is_a_final_reported_result(run_here, phantom_data, quick, tmp_path):
    wild = {"stages.cells.training.optimizer": "sgd", "stages.cells.training.learning_rate": 1e30}
    run = run_here("demo", phantom_data, tmp_path, quick | wild)
    assert run.results["arms"]["mstl"]["problems"][:2] == ["fold 0 diverged", "fold 1 diverged"]
    assert set(run.predictions["arm"]) == {"control"}
    assert labels(run_here("demo", phantom_data, tmp_path, quick | wild)) == []


def test_a_search_never_sees_its_folds_test_patients(run_here, phantom_data, tiny, tmp_path):
    search = {"trials": 4, "space": {"training.learning_rate": {"low": 1e-6, "high": 1e-2, "log": True}}}
    changes = tiny | {"arms": ["control"], "epochs": 4, "max_folds": 2, "search": search}
    run = run_here("demo", phantom_data, tmp_path, changes)
    splits, store = pd.read_parquet(run.path / "splits.parquet"), FitStore(Location.of(tmp_path))
    chosen = json.loads((run.path / "run.json").read_text())["arms"]["control"]["fits"]
    for fold in (0, 1):
        test = set(splits.query("fold == @fold and role == 'test'")["patient"])
        trials = [trial for trial in run.trials if trial.fits[0].fold == fold]
        assert [trial.stop_epoch for trial in trials] == [1, 1, 1, 1, 2, 2, None]
        # A worker is given the pixels of `rows` and no others.
        assert all(test.isdisjoint(trial.rows["patient"]) for trial in trials[:-1])
        best = max(
            (trial.fits[0] for trial in trials[4:6]), key=lambda fit: store.rung(fit, 2).validation_auc
        )
        assert trials[-1].fits[0].name == best.name == chosen[fold]["name"]
        assert len(store.record(best).history) == 4
    assert len(list(tmp_path.glob("fits/*/scores-*"))) == 2


def refused(message, study, data, out, changes=None):
    with pytest.raises(UserError, match=message):
        mammo_ray.run(study, data, out, changes)
    assert not list(out.glob("fits/*"))


def test_mistakes_stop_the_run_before_training(phantom_data, textured, tmp_path):
    out = tmp_path / "run"
    refused("needs --data cells=DATASET", "mstl", {"mammograms": phantom_data["mammograms"]}, out)
    refused("is not a dataset: it does not exist", "mstl", phantom_data | {"cells": tmp_path / "typo"}, out)
    refused("needs cells", "mstl", phantom_data | {"cells": textured(4)}, out)
    refused(r"Too few \w+ patients \(2\)", "mstl", phantom_data | {"mammograms": textured(4)}, out)
    refused("no pixel spacing", "cbam", {"mammograms": textured(30)}, out, {"split": {"validation": 0.25}})
    refused("timm has no model", "mstl", phantom_data, out, {"network.backbone": "resnet51.x"})
    refused(
        "Cannot get the weights of test_vit",
        "mstl",
        phantom_data,
        out,
        {"network.backbone": "test_vit.r160_in1k"},
    )
    (tmp_path / "thesis.txt").write_text("mine")
    refused("is not a run", "mstl", phantom_data, tmp_path)
    (tmp_path / "weights").mkdir()
    refused("is not a run", "mstl", phantom_data, tmp_path)


def test_an_external_patient_in_training_stops_the_run(textured, tmp_path):
    same_id = textured(4, first=100, columns=lambda patient, image: {"patient_id": f"t{patient - 71}"})
    data = {"mammograms": textured(30), "external": same_id}
    refused("1 patients .* are in both external and mammograms", "recommended", data, tmp_path)


def test_patients_marked_as_test_are_not_trained_on_unless_the_user_asks(run_here, textured, tiny, tmp_path):
    data = {"mammograms": textured(40, columns=lambda n, _: {"split": "test" if n < 10 else "train"})}
    marked, short = {f"T{n}" for n in range(10)}, tiny | {"epochs": 1, "max_folds": 1}

    def tested(name, changes):
        run = run_here("recommended", data, tmp_path / name, short | changes)
        return set(pd.read_parquet(run.path / "splits.parquet").query("role == 'test'")["patient_id"])

    assert tested("default", {}) == marked
    assert "method: column" in (tmp_path / "default/study.yaml").read_text()
    assert tested("asked", {"split.method": "kfold"}) - marked
    with pytest.raises(UserError, match=r"split\.folds has no effect"):
        tested("ten", {"split.folds": 10})

    mix = {"mammograms": [data["mammograms"], textured(10, first=100)]}
    with pytest.raises(UserError, match=r"20 rows have no value.*split\.method=kfold"):
        mammo_ray.run("recommended", mix, tmp_path / "mix", short, dry_run=True)


def test_a_dry_run_finds_a_misspelt_backbone(phantom_data, tmp_path):
    with pytest.raises(UserError, match="timm has no model"):
        mammo_ray.run("mstl", phantom_data, tmp_path, {"network.backbone": "resnet5O.tv_in1k"}, dry_run=True)
