import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import mammo_ray
from mammo_ray.datasets.store import open_dataset
from mammo_ray.errors import UserError
from mammo_ray.imaging.picture import Picture
from mammo_ray.inference.explain import SIDE, explanation_png, saliency
from mammo_ray.inference.export import export_onnx
from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.phantoms import write_phantom_mammograms
from mammo_ray.storage import Location

MEMBERS = [{}, {"input.context": 2.5, "network.attention": "both", "network.pooling": "pyramid"}]


@pytest.fixture(scope="module")
def recipe(tiny):
    arm = {
        "arms.recommended.ensemble": MEMBERS,
        "training.layer_decay": 1,
        "network.drop_path": 0,
        "test_views": 2,
    }
    return tiny | {"epochs": 6, "max_folds": 2, "split": {"folds": 3, "validation": 0.4}} | arm


@pytest.fixture(scope="module")
def run(run_here, phantom_data, recipe, tmp_path_factory):
    return run_here(
        "recommended", {"mammograms": phantom_data["mammograms"]}, tmp_path_factory.mktemp("run"), recipe
    )


@pytest.fixture(scope="module")
def folder(run):
    return run.path / "models/recommended"


def test_a_fold_copied_alone_reproduces_its_test_scores_in_a_new_process(
    run, folder, phantom_manifest, tmp_path
):
    shutil.copytree(folder / "fold-1", tmp_path / "model")
    command = ["predict", tmp_path / "model", phantom_manifest, "--out", tmp_path / "scores.csv"]
    subprocess.run([sys.executable, "-m", "mammo_ray", *command], check=True, capture_output=True)
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="sample_id")
    tested = run.predictions.query("fold == 1 and role == 'test'").set_index("sample_id")

    np.testing.assert_allclose(scores["score"][tested.index], tested["score"], atol=1e-5)
    np.testing.assert_allclose(
        scores["lesion_score"][tested.index],
        tested.groupby("lesion_id")["score"].transform("mean"),
        atol=1e-5,
    )
    assert set(scores.index[~scores["seen_in_training"]]) == set(tested.index)
    figures = json.loads((tmp_path / "scores-report/results.json").read_text())["arms"]["recommended"]
    assert figures["auc"]["mean"] == pytest.approx(run.results["arms"]["recommended"]["auc"]["folds"][1])
    assert "left out of every figure" in (tmp_path / "scores-report/report.html").read_text()


def test_image_manifest_and_dataset_agree_and_the_ensemble_is_its_folds_mean(
    folder, phantom_data, phantom_manifest
):
    model = mammo_ray.load_model(folder)
    listed = model.predict(phantom_manifest).set_index("sample_id")["score"]
    stored = model.predict(phantom_data["mammograms"]).set_index("sample_id")["score"]
    np.testing.assert_allclose(stored[listed.index], listed, atol=1e-5)
    folds = [mammo_ray.load_model(folder / f"fold-{n}").predict(phantom_manifest)["score"] for n in (0, 1)]
    np.testing.assert_allclose(np.mean(folds, axis=0), listed, atol=1e-5)

    row = pd.read_csv(phantom_manifest).iloc[0]
    image, spacing = phantom_manifest.parent / row["image"], (row["spacing_x_mm"], row["spacing_y_mm"])
    alone = model.predict(image, box=tuple(row[["x", "y", "w", "h"]]), spacing_mm=spacing).iloc[0]
    assert alone["score"] == pytest.approx(listed.iloc[0], abs=1e-5)
    assert (alone["seen_in_training"], alone["outside_training_data"]) == (True, "")
    finer = model.predict(image, box=tuple(row[["x", "y", "w", "h"]]), spacing_mm=(0.05, 0.05))
    assert "pixel spacing outside" in finer["outside_training_data"][0]
    with pytest.raises(UserError, match="--box"):
        model.predict(image)


def test_without_patient_ids_there_are_figures_but_no_intervals(folder, textured, tmp_path):
    manifest = textured(24, columns=lambda n, _: {"site": "ab"[n < 12]}).parent / "manifest.csv"
    pd.read_csv(manifest).drop(columns="patient_id").to_csv(bare := manifest.with_stem("bare"), index=False)
    known, unknown = (mammo_ray.predict(folder, file, tmp_path / file.name) for file in (manifest, bare))
    with_ids, without = (each.results["arms"]["recommended"]["auc"] for each in (known, unknown))
    assert with_ids["low"] < with_ids["mean"] == without["mean"]
    assert without["low"] is None
    assert "no patient_id, so there are no intervals" in unknown.report.read_bytes().decode()

    pd.read_csv(bare).drop(columns="label").to_csv(bare, index=False)
    assert mammo_ray.predict(folder, bare, tmp_path / bare.name).results is None
    assert not unknown.report.parent.children(), "the earlier figures would pass for these"


def test_ids_that_cannot_be_compared_give_no_figures_and_start_no_study(folder, textured, recipe, tmp_path):
    model = shutil.copytree(folder / "fold-0", tmp_path / "model")
    record = json.loads((model / "model.json").read_text())
    record["trained_on"][0]["id_key"] = "of another machine"
    (model / "model.json").write_text(json.dumps(record))
    data = textured(24)
    scored = mammo_ray.predict(model, data, tmp_path / "scores.csv")
    assert (len(scored.scores), scored.results) == (48, None) and "--source" in scored.notes[-1]
    with pytest.raises(UserError, match="could leak"):
        mammo_ray.run(
            "recommended", {"mammograms": data}, tmp_path / "run", recipe | {"start_from": str(model)}
        )


def test_a_box_on_the_background_gets_no_score(folder, tmp_path):
    tissue = np.random.default_rng(0).integers(80, 200, (100, 50), dtype=np.uint8)
    cv2.imwrite(tmp_path / "left.png", np.pad(tissue, ((0, 0), (0, 50))))
    with pytest.raises(UserError, match="black background"):
        mammo_ray.load_model(folder).predict(tmp_path / "left.png", box=(70, 40, 20, 20))


def test_a_model_holds_no_readable_id(run, folder):
    text = "".join(file.read_text() for file in folder.rglob("*") if file.suffix in (".json", ".md")).lower()
    assert "patients" in text
    assert not [name for name in run.predictions["patient_id"].unique() if name.lower() in text]


def test_predict_does_not_overwrite_another_file(folder, phantom_manifest):
    with pytest.raises(UserError, match="not a file of scores"):
        mammo_ray.predict(folder, phantom_manifest, out=phantom_manifest)


def test_onnx_agrees_with_pytorch(folder, phantom_data, tmp_path):
    model, dataset = mammo_ray.load_model(folder / "fold-0"), open_dataset(phantom_data["mammograms"])
    pictures = list(dataset.read_pictures("roi", dataset.samples["sample_id"][:7]).values())
    export_onnx(model, Location.of(tmp_path / "model.onnx"))
    described = json.loads((tmp_path / "model.onnx.json").read_text())["inputs"]
    feeds = {
        name: model.prepared(pictures, each).numpy()
        for name, each in zip(described, model.network.tasks, strict=True)
    }
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feeds)
    np.testing.assert_allclose(scores, model.score(pictures), atol=1e-4)
    assert np.ptp(scores) > 0.01


def test_an_oblong_model_scores_explains_and_exports(run_here, phantom_data, tiny, tmp_path):
    changes = tiny | {"arms": ["control"], "epochs": 2, "max_folds": 1, "input.size": [64, 32]}
    run = run_here("mstl-quick", phantom_data, tmp_path / "run", changes)
    model = mammo_ray.load_model(run.path / "models/control")
    tested = run.predictions.query("role == 'test'").set_index("sample_id")["score"]
    scores = model.predict(phantom_data["mammograms"]).set_index("sample_id")["score"]
    np.testing.assert_allclose(scores[tested.index], tested, atol=1e-5)

    dataset = open_dataset(phantom_data["mammograms"])
    (picture,) = dataset.read_pictures("image", dataset.samples["image_id"][:1]).values()
    drawn = cv2.imdecode(np.frombuffer(explanation_png(model, picture), np.uint8), cv2.IMREAD_COLOR)
    assert drawn.shape == (2 * SIDE, 2 * SIDE, 3)
    export_onnx(model, Location.of(tmp_path / "model.onnx"))
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()[0].shape[2:] == [64, 32]


def test_saliency_falls_on_a_planted_lesion_and_depends_on_the_weights(run_here, tiny, tmp_path):
    rng = np.random.default_rng(0)

    def breast(spot):
        pixels = cv2.resize(rng.uniform(0.3, 0.45, (8, 8)), (128, 128), interpolation=cv2.INTER_CUBIC)
        return cv2.circle(pixels, spot, 12, 1.0, -1) if spot else pixels

    for n in range(60):
        spot = rng.integers(20, 108, 2).tolist() if n % 2 else None
        cv2.imwrite(tmp_path / f"{n}.png", np.pad(255 * breast(spot), 4).astype(np.uint8))
    rows = [{"image": f"{n}.png", "patient_id": n, "label": n % 2} for n in range(60)]
    pd.DataFrame(rows).to_csv(tmp_path / "manifest.csv", index=False)
    build_here("manifest", tmp_path / "manifest.csv", tmp_path / "spots")
    changes = tiny | {"arms": ["control"], "input.size": 128, "max_folds": 1, "network.dense": []}
    trained = run_here("demo", {"mammograms": tmp_path / "spots"}, tmp_path / "run", changes)
    model = mammo_ray.load_model(trained.path / "models/control")

    spots = [(30, 95), (95, 30), (95, 95), (30, 30)]
    pictures = [Picture((65535 * breast(spot)).astype(np.uint16)) for spot in spots]
    maps = [saliency(model, picture)["Grad-CAM: malignancy"] for picture in pictures]
    for spot, found in zip(spots, maps, strict=True):
        row, column = np.array(np.unravel_index(found.argmax(), found.shape)) * 128 / SIDE
        # The map has cells of 32 pixels, and each spot lies where four of them meet.
        assert max(abs(column - spot[0]), abs(row - spot[1])) < 32

    torch.manual_seed(0)
    for value in model.network.parameters():
        value.copy_(torch.randn_like(value) * value.std().nan_to_num(1))
    scrambled = [saliency(model, picture)["Grad-CAM: malignancy"] for picture in pictures]
    assert np.abs(np.array(maps) - scrambled).mean() > 0.05


def test_an_explanation_shows_attention_where_there_is_one(folder, phantom_data):
    dataset = open_dataset(phantom_data["mammograms"])
    (picture,) = dataset.read_pictures("roi", dataset.samples["sample_id"][:1]).values()
    png = explanation_png(mammo_ray.load_model(folder), picture)
    assert cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR).shape == (SIDE, 3 * SIDE, 3)


def test_a_hospital_recalibrates_a_model_on_its_own_cases(
    run_here, folder, textured, recipe, phantom_manifest, tmp_path
):
    own = textured(40)
    changes = recipe | {"start_from": str(folder / "fold-0"), "epochs": 0, "max_folds": 1}
    again = run_here("recommended", {"mammograms": own}, tmp_path, changes)
    before = mammo_ray.load_model(folder / "fold-0").predict(own).set_index("sample_id")["score"]
    after = again.predictions.set_index("sample_id")["score"]
    assert after.corr(before[after.index], method="spearman") > 0.999
    assert set(pd.read_parquet(tmp_path / "splits.parquet")["role"]) == {"validation", "test"}
    with pytest.raises(UserError, match="Calibration needs 5"):
        mammo_ray.run("recommended", {"mammograms": textured(6)}, tmp_path / "few", changes)
    with pytest.raises(UserError, match="would replace"):
        mammo_ray.run("recommended", {"mammograms": own}, folder.parents[1], changes)
    # The new model remembers whom its ancestor saw.
    assert (
        mammo_ray.load_model(tmp_path / "models/recommended")
        .predict(phantom_manifest)["seen_in_training"]
        .any()
    )


def test_starting_from_a_model_that_saw_the_test_patients_stops_the_run(
    folder, recipe, phantom_manifest, tmp_path
):
    table = pd.read_csv(phantom_manifest)
    renamed = table.assign(
        patient_id="new-" + table["patient_id"], image=f"{phantom_manifest.parent}/" + table["image"]
    )
    renamed.to_csv(tmp_path / "renamed.csv", index=False)
    build_here("manifest", tmp_path / "renamed.csv", tmp_path / "renamed")
    with pytest.raises(UserError, match=r"has seen \d+ of the test patients"):
        mammo_ray.run(
            "recommended",
            {"mammograms": tmp_path / "renamed"},
            tmp_path / "run",
            recipe | {"start_from": str(folder)},
        )


def test_a_newer_or_damaged_model_is_refused_by_name(folder, phantom_manifest, tmp_path):
    copy = shutil.copytree(folder / "fold-0", tmp_path / "model")
    next(copy.glob("*-head.safetensors")).write_bytes(b"cut short")
    with pytest.raises(UserError, match="missing or damaged"):
        mammo_ray.load_model(copy).predict(phantom_manifest)
    (copy / "model.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="has format 3"):
        mammo_ray.load_model(copy)
    with pytest.raises(UserError, match=r"Try .*models/recommended"):
        mammo_ray.load_model(folder.parent.parent)


def test_an_array_and_a_dataframe_give_the_scores_of_their_files(folder, phantom_manifest):
    model, table = mammo_ray.load_model(folder), pd.read_csv(phantom_manifest)[:4]
    expected = model.predict(phantom_manifest)["score"][:4]
    table["image"] = [phantom_manifest.parent / image for image in table["image"]]
    np.testing.assert_allclose(model.predict(table)["score"], expected, atol=1e-5)
    pixels, box = cv2.imread(table["image"][0]), table.loc[0, list("xywh")].to_numpy(float)
    for array in (pixels, pixels[..., 0], pixels[..., 0] / 255):
        assert model.predict(array, box, 0.8)["score"][0] == pytest.approx(expected[0], abs=1e-5)
    with pytest.raises(UserError, match="Give one image"):
        model.predict(np.ones((5, 64, 64)), box)


def test_noise_and_a_row_without_a_position_get_a_reason_and_the_rest_a_score(
    folder, phantom_manifest, tmp_path
):
    table = pd.read_csv(phantom_manifest)[:6:2].reset_index(drop=True)
    table["image"] = [phantom_manifest.parent / image for image in table["image"]]
    cv2.imwrite(tmp_path / "noise.png", np.random.default_rng(0).integers(0, 256, (224, 176), np.uint8))
    table.loc[1, "image"], table.loc[2, list("xywh")] = tmp_path / "noise.png", None
    table.to_csv(tmp_path / "m.csv", index=False)
    for source in (
        tmp_path / "m.csv",
        build_here("manifest", tmp_path / "m.csv", tmp_path / "data").location,
    ):
        done = mammo_ray.predict(folder, source, tmp_path / "scores.csv")
        scores = pd.read_csv(tmp_path / "scores.csv")
        assert scores[["score", "prediction", "lesion_prediction"]].notna().sum(axis=1).tolist() == [3, 0, 0]
        assert (
            "not look like a mammogram" in scores["problem"][1]
            and "no lesion position" in scores["problem"][2]
        )
        assert any(table["sample_id"][2] in note for note in done.notes)


def test_lesions_numbered_within_unnamed_patients_are_not_averaged(folder, phantom_manifest):
    table = pd.read_csv(phantom_manifest)[:8:2].assign(lesion_id=1).drop(columns=["patient_id", "view"])
    table["image"] = [phantom_manifest.parent / image for image in table["image"]]
    with pytest.raises(UserError, match="Add a `patient_id` column"):
        mammo_ray.load_model(folder).predict(table)


def test_a_lesion_with_one_view_gets_one_verdict(folder, phantom_manifest):
    table = pd.read_csv(phantom_manifest).query("view == 'CC'")
    table["image"] = [phantom_manifest.parent / image for image in table["image"]]
    model = mammo_ray.load_model(folder)
    model.record.lesion_threshold = 1
    scores = model.predict(table)
    assert scores["prediction"].nunique() == 2 and scores["prediction"].equals(scores["lesion_prediction"])


def test_a_turned_copy_and_a_respelt_id_count_as_seen(folder, phantom_manifest, tmp_path):
    model, table = mammo_ray.load_model(folder), pd.read_csv(phantom_manifest)
    row = table[model.predict(phantom_manifest)["seen_in_training"]].iloc[0]
    cv2.imwrite(tmp_path / "turned.png", cv2.imread(phantom_manifest.parent / row["image"])[::-1])
    turned = {**row, "image": tmp_path / "turned.png", "y": 224 - row["y"] - row["h"], "patient_id": "new"}
    strangers = pd.read_csv(write_phantom_mammograms(Location.of(tmp_path), 1, seed=9).path)
    strangers["image"] = [tmp_path / image for image in strangers["image"]]
    strangers.loc[0, "patient_id"] = row["patient_id"].replace("-", "")
    scores = model.predict(pd.concat([pd.DataFrame([turned]), strangers]))
    assert scores["seen_in_training"].tolist() == [True, True, False]


def test_weights_with_a_zeroed_sector_are_named(folder, phantom_manifest, spoil, tmp_path):
    copy = shutil.copytree(folder / "fold-0", tmp_path / "model")
    spoil(victim := next(copy.glob("*backbone*")), "zeroed")
    with pytest.raises(UserError, match=f"{victim} is missing or damaged"):
        mammo_ray.load_model(copy).predict(phantom_manifest)
