import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

from mammo_ray.errors import UserError
from mammo_ray.ingestion.building import build_here
from mammo_ray.studies.fit_store import FitStore


@pytest.fixture(scope="module")
def changes(tiny):
    return tiny | {"arms": "control", "epochs": 3, "max_folds": 1, "resources.checkpoint_seconds": 0}


@pytest.fixture(scope="module")
def finished(run_here, phantom_data, changes, tmp_path_factory):
    return run_here("demo", phantom_data, tmp_path_factory.mktemp("finished") / "run", changes)


def reingested(manifest, folder, edit):
    table = pd.read_csv(manifest)
    edit(
        table.assign(image=[manifest.parent / image for image in table["image"]], image_id=table["image"])
    ).to_csv(folder / "m.csv", index=False)
    return {"mammograms": build_here("manifest", folder / "m.csv", folder / "data").location}


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("scores-*", "truncated"),
        ("fit.json", "truncated"),
        ("*/backbone*", "deleted"),
        ("*/head*", "truncated"),
        ("*/backbone*", "zeroed"),
    ],
)
def test_the_same_command_makes_a_damaged_file_again(
    finished, run_here, phantom_data, changes, spoil, tmp_path, capsys, file, damage
):
    run = shutil.copytree(finished.path, tmp_path / "run")
    (victim,) = run.glob(f"fits/*/{file}")
    spoil(victim, damage)
    again = run_here("demo", phantom_data, run, changes)
    assert f"{victim} is missing or damaged" in capsys.readouterr().err
    pd.testing.assert_frame_equal(again.predictions, finished.predictions)


@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
def test_a_damaged_checkpoint_is_set_aside(
    finished, run_here, phantom_data, changes, spoil, tmp_path, monkeypatch, damage
):
    save = FitStore.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FitStore, "save_checkpoint", save_and_stop)
        run_here("demo", phantom_data, tmp_path, changes)
    spoil(*tmp_path.glob("fits/*/checkpoints/*"), damage)
    pd.testing.assert_frame_equal(
        run_here("demo", phantom_data, tmp_path, changes).predictions, finished.predictions
    )


def test_a_cut_shard_is_named_before_anything_trains(run_here, phantom_data, changes, spoil, tmp_path):
    data = shutil.copytree(phantom_data["mammograms"], tmp_path / "data")
    spoil(victim := next(data.glob("image/*")), "truncated")
    with pytest.raises(UserError, match=f"{victim} is missing or damaged. Run the ingest"):
        run_here("demo", {"mammograms": data}, tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_a_scratch_disk_without_room_is_named_with_its_setting(
    run_here, phantom_data, changes, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"scratch disk of /.*TMPDIR"):
        run_here("demo", phantom_data, tmp_path, changes)


def test_a_corrected_site_retrains_nothing(finished, run_here, phantom_manifest, changes, tmp_path):
    run = shutil.copytree(finished.path, tmp_path / "run")
    data = reingested(
        phantom_manifest, tmp_path, lambda table: table.assign(site=["east", *table["site"][1:]])
    )
    again = run_here("demo", data, run, changes)
    assert again.trials == [] and "east" in set(pd.read_parquet(run / "samples.parquet")["site"])


def test_normal_images_count_only_when_asked_and_unlabelled_ones_never(
    run_here, phantom_manifest, changes, tmp_path
):
    def relabel(table):
        table.loc[:7, ["label", *"xywh"]] = ["normal", *[None] * 4]
        table.loc[8:9, "label"] = "none"
        return table

    data = reingested(phantom_manifest, tmp_path, relabel)
    for rule, samples, benign in (("leave_out", 84, 42), ("negative", 92, 50)):
        run_here("demo", data, tmp_path / rule, changes | {"normal_images": rule})
        labels = pd.read_parquet(tmp_path / rule / "samples.parquet")["label"]
        assert (len(labels), (labels == 0).sum()) == (samples, benign)
        assert "Normal images" in (tmp_path / rule / "run.json").read_text()
