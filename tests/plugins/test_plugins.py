import argparse
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import mammo_ray
from mammo_ray.errors import UserError
from mammo_ray.networks.weights import load_checkpoint
from mammo_ray.plugins import read_plugins

SHORT = {"input.size": 32, "epochs": 2, "max_folds": 1, "evaluation.resamples": 100}
OTHER_ARM = {
    f"arms.recommended.stages.mammograms.network.{key}": value
    for key, value in (("backbone", "test_resnet"), ("pretrained", False))
}


@pytest.fixture
def planned(manuals_files, phantom_data, monkeypatch):
    monkeypatch.chdir(manuals_files)

    def names(changes=None):
        data = {"mammograms": phantom_data["mammograms"]}
        fits = mammo_ray.run("mine.yaml", data, "run", SHORT | OTHER_ARM | (changes or {}), dry_run=True).fits
        return {fit.label.split("-")[0]: fit.name for fit in fits}

    return names


def test_the_manuals_page_through_ray_and_then_predict_in_a_new_process(
    manuals_files, phantom_data, phantom_manifest
):
    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=manuals_files, capture_output=True, text=True)

    program = f"""
import os
before = dict(os.environ)
import mammo_ray
run = mammo_ray.run("mine.yaml", {{"mammograms": "{phantom_data["mammograms"]}"}}, "run", {SHORT | OTHER_ARM})
run.model("mine", "my_ideas.py").predict("{phantom_manifest}")
assert dict(os.environ) == before, set(os.environ.items()) ^ set(before.items())
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr
    run = mammo_ray.open_run(manuals_files / "run")
    assert list(run.summary.index) == ["recommended", "mine"] and list(run.comparisons["first"]) == ["mine"]
    assert (
        len(run.history) == 4
        and "cannot know which patients" in (manuals_files / "run/report.html").read_text()
    )

    predict = ["-m", "mammo_ray", "predict", "run/models/mine", phantom_manifest]
    refused = python(*predict)
    assert refused.returncode == 2 and "--plugin my_ideas.py" in refused.stderr
    done = python(*predict, "--plugin", "my_ideas.py")
    assert done.returncode == 0, done.stderr
    tested = run.predictions.query("arm == 'mine'").set_index("sample_id")["score"]
    scores = pd.read_csv(manuals_files / "scores.csv", index_col="sample_id")["score"]
    np.testing.assert_allclose(scores[tested.index], tested, atol=1e-5)

    (plugin := manuals_files / "my_ideas.py").write_text(plugin.read_text().replace("ReLU", "Tanh"))
    with pytest.raises(UserError, match="has changed since"):
        run.model("mine", plugin)
    assert run.model("mine", *manuals_files.glob("run/plugins/*/my_ideas.py")).record.supplied_weights


def test_training_starts_from_the_checkpoints_tensors(run_here, manuals_files, phantom_data):
    changes = SHORT | {
        "arms": ["mine"],
        "network.weights": manuals_files / "encoder.pt",
        "network.frozen": True,
    }
    run = run_here(
        manuals_files / "mine.yaml",
        {"mammograms": phantom_data["mammograms"]},
        manuals_files / "run",
        changes,
    )
    saved = load_file(*run.path.glob("models/mine/fold-0/*backbone*"))["model.0.weight"]
    assert torch.equal(saved, torch.load(manuals_files / "encoder.pt")["model"]["image_encoder.0.weight"])


def test_a_fit_is_named_by_the_content_of_its_checkpoint_and_plug_in(planned, manuals_files):
    first, plugin = planned(), manuals_files / "my_ideas.py"
    (manuals_files / "encoder.pt").rename("moved.pt")
    moved = {"arms.mine.stages.mammograms.network.weights": "moved.pt"}
    assert planned(moved) == first
    torch.save(torch.load("moved.pt") | {"epoch": 4}, "moved.pt")
    seen = [first, planned(moved)]

    plugin.write_text(f"from parts.margin import MARGIN\n{plugin.read_text()}")
    (manuals_files / "parts").mkdir()
    for margin in (1, 2):
        (manuals_files / "parts/margin.py").write_text(f"MARGIN = {margin}")
        seen.append(planned(moved))
    assert [len({names[arm] for names in seen}) for arm in ("mine", "recommended")] == [4, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("logits[:, 0]", "logits[:, 7]", r"my_ideas.py, line 17: IndexError"),
        ("import torch\n", "import torhc\n", r"my_ideas.py, line 1: ModuleNotFoundError"),
        ("return nn", "return return", "my_ideas.py cannot be read"),
        ('"hinge"', '"hinges"', "no loss 'hinge'. Choose from cross_entropy, focal, hinges"),
        ("(32, 32)", "(32, 64)", r"of another shape \(6.weight"),
    ],
)
def test_a_mistake_in_a_plug_in_is_one_message_before_training(planned, manuals_files, old, new, message):
    (plugin := manuals_files / "my_ideas.py").write_text(plugin.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        planned()


def test_a_plug_in_may_be_a_module_of_a_package(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").touch()
    (tmp_path / "lab/ideas.py").write_text("from .losses import mine")
    (tmp_path / "lab/losses.py").write_text(
        "import mammo_ray\nmine = mammo_ray.register_loss('mine')(lambda *_: 3)"
    )
    (tmp_path / "lab/unrelated.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    (plugin,) = read_plugins(["lab.ideas"])
    assert plugin.offers("loss")["mine"]() == 3 and len(plugin.files) == 3


def loaded(tmp_path, content, name="resnet18", prefix=None, save=torch.save):
    save(content, tmp_path / "file")
    network = timm.create_model(name, num_classes=0)
    load_checkpoint(network, (tmp_path / "file").read_bytes(), "file", prefix)
    return network


def test_checkpoints_as_they_are_published(tmp_path):
    plain = timm.create_model("test_resnet").state_dict()
    wrapped = {"state_dict": {f"module.{name}": value for name, value in plain.items()}}
    extras = {"args": argparse.Namespace(rate=1), "best": np.float64(0.9)}
    for content, save in ((plain, save_file), (plain, torch.save), (wrapped | extras, torch.save)):
        assert torch.equal(
            next(loaded(tmp_path, content, "test_resnet", save=save).parameters()), plain["conv1.0.weight"]
        )

    twice = {"model": timm.create_model("test_resnet").state_dict(), "ema": plain}
    with pytest.raises(UserError, match="weights_prefix"):
        loaded(tmp_path, twice, "test_resnet")
    assert torch.equal(
        next(loaded(tmp_path, twice, "test_resnet", "ema").parameters()), plain["conv1.0.weight"]
    )


@pytest.mark.parametrize(
    ("held", "wanted", "message"),
    [("resnet10t", "resnet14t", r"missing \(layer1"), ("resnet26t", "resnet14t", r"left over \(layer1.1")],
)
def test_a_partial_match_is_refused_by_its_tensors(tmp_path, held, wanted, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, timm.create_model(held).state_dict(), wanted)


def test_a_checkpoints_code_is_not_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="without running code"):
        loaded(tmp_path, {"model": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


def test_every_public_name_has_an_example_and_describes_its_arguments():
    for name in mammo_ray.__all__:
        text = getattr(mammo_ray, name).__doc__
        assert "Example:" in text and ("Args:" in text or name.endswith("Error")), name
