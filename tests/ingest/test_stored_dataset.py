import numpy as np
import pyarrow.parquet as pq
import pytest
from sample_files import BOX, codes, ingest_rows, mammogram, write_dicom, write_rows

from mammo_ray.errors import UserError
from mammo_ray.imaging.reader import read_image
from mammo_ray.ingestion import shards
from mammo_ray.workflows.inspect import inspect


@pytest.mark.parametrize("seed", range(12))
def test_a_position_survives_the_way_to_the_stored_breast_and_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(300, 700, 2).tolist()
    x, y, radius = round(random.uniform(0.15, 0.4) * width), round(random.uniform(0.35, 0.65) * height), 14
    values = np.pad(mammogram(seed, (height, width), x, y, radius), ((40, 0), (0, 90)))
    y += 40
    if seed % 2:
        values, x = values[:, ::-1], values.shape[1] - 1 - x
    spacing = random.choice([0.04, 0.07, 0.1, 0.3], 2).tolist()
    inverted = {"PhotometricInterpretation": "MONOCHROME1"} if seed % 3 == 0 else {}
    write_dicom(
        tmp_path / "a.dcm", codes(1 - values if inverted else values), PixelSpacing=spacing, **inverted
    )
    box = [x - radius, y - radius, 2 * radius + 1, 2 * radius + 1]
    row = {"image": "a.dcm", "patient_id": "a", "label": "M", "outline": f"{x} {y} {x + 5} {y} {x} {y + 5}"}
    ingest_rows(tmp_path, [row | dict(zip("xywh", box, strict=True))])

    (stored,) = pq.read_table(tmp_path / "dataset/image").to_pylist()
    pixels = np.frombuffer(stored["pixels"], "<u2").reshape(stored["height"], stored["width"])
    corner, sides = np.reshape(stored["lesions"][0]["box"], (2, 2))
    bright = np.argwhere(pixels > 0.65 * 65535).mean(axis=0)[::-1] + 0.5
    np.testing.assert_allclose(corner + sides / 2, bright, atol=0.3)
    np.testing.assert_allclose(
        [*(stored["origin"] + corner * stored["step"]), *(sides * stored["step"])], box
    )
    first = stored["origin"] + np.multiply(stored["lesions"][0]["outline"][:2], stored["step"])
    np.testing.assert_allclose(first, (x + 0.5, y + 0.5))
    assert stored["spacing_mm"] == pytest.approx(max(0.1, spacing[1]), rel=0.02)


def test_a_coarse_breast_is_stored_without_loss(tmp_path):
    dataset = ingest_rows(tmp_path, [write_rows(tmp_path, 1)[0] | {"spacing_mm": 0.3}])
    (picture,) = dataset.read_pictures("image", ["images/0.png"]).values()
    (left, top), (height, width) = map(int, picture.frame.origin), picture.pixels.shape
    source = read_image(tmp_path / "images/0.png").levels
    np.testing.assert_array_equal(picture.pixels, source[top : top + height, left : left + width])


def test_shards_are_sized_by_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_LEAST_SHARD_BYTES", 600_000)
    small = [row | dict.fromkeys(BOX, "") for row in write_rows(tmp_path, 9)]
    large = [{"image": f"{n}.dcm", "patient_id": f"d{n}", "label": "B"} for n in range(3)]
    for number, row in enumerate(large):
        write_dicom(tmp_path / row["image"], codes(mammogram(20 + number, (700, 500))))
    dataset = ingest_rows(tmp_path, large + small)
    assert sorted(len(shard.read()) for shard in dataset.shards("image"))[:3] == [1, 1, 1]
    assert len(dataset.shards("image")) < 6


def test_normal_and_unlabelled_images_findings_and_exams(tmp_path):
    rows = [row | {"exam_id": "e1", "finding": "Calcifications"} for row in write_rows(tmp_path, 3)]
    rows[1] |= {"label": "Normal", "finding": ""} | dict.fromkeys(BOX, "")
    rows[2] |= {"label": "none", "finding": "Mass"}
    dataset = ingest_rows(tmp_path, rows)
    table = pq.read_table(tmp_path / "dataset" / dataset.card.samples_file).to_pydict()
    assert (table["label"], dataset.card.classes) == ([0, 2, None], ["benign", "malignant", "normal"])
    assert (table["finding"], table["exam_id"]) == (["calcification", None, "mass"], ["e1"] * 3)
    with pytest.raises(UserError, match="normal image has no lesion"):
        ingest_rows(tmp_path, [rows[0] | {"label": "normal"}], "other")


def test_a_manifest_without_labels_can_be_inspected(tmp_path):
    rows = [{"image": row["image"], "patient_id": row["patient_id"]} for row in write_rows(tmp_path, 2)]
    assert "Rows without a label" in inspect(ingest_rows(tmp_path, rows).location)


@pytest.mark.parametrize("file", ["roi/*", "image/*", "samples-*"])
@pytest.mark.parametrize("damage", ["zeroed", "truncated", "deleted"])
def test_damage_is_named_and_the_same_ingest_mends_it(tmp_path, spoil, file, damage):
    rows = write_rows(tmp_path, 2)
    card = ingest_rows(tmp_path, rows).card
    (victim,) = (tmp_path / "dataset").glob(file)
    spoil(victim, damage)
    with pytest.raises(UserError, match=f"{victim} is missing or damaged"):
        inspect(tmp_path / "dataset")
    assert ingest_rows(tmp_path, rows).card == card
    assert "2 patients" in inspect(tmp_path / "dataset")
