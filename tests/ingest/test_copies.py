import cv2
import numpy as np
import pytest
from sample_files import codes, ingest_rows, mammogram, real_data, write_image, write_rows

from mammo_ray.datasets.copies import copy_groups
from mammo_ray.errors import UserError
from mammo_ray.imaging.reader import read_image
from mammo_ray.imaging.tissue import find_tissue, with_dark_air
from mammo_ray.ingestion.audits import join_samples
from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.landmarks import landmarks_of
from mammo_ray.ingestion.signatures import signature_of


def film(seed):
    """A breast with glands, which plain noise lacks."""
    glands = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(330, 240)), (0, 0), 3.5)
    breast = mammogram(seed, glands.shape, radius=0) > 0
    return np.clip(0.5 + 0.1 * glands / glands.std(), 0.1, 0.9) * breast


def turned(values, degrees):
    height, width = values.shape
    return cv2.warpAffine(
        values, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height)
    )


CHANGES = {
    "trimmed by 1%": lambda values: values[len(values) // 100 :, values.shape[1] // 100 :],
    "trimmed by 8%": lambda values: values[len(values) // 12 : -len(values) // 12, values.shape[1] // 12 :],
    "turned by 2 degrees": lambda values: turned(values, 2),
    "turned by 37 degrees": lambda values: turned(values, 37),
    "turned by 90 degrees": np.rot90,
    "flipped": np.flipud,
    "padded": lambda values: np.pad(values, ((0, 90), (60, 10))),
    "stretched": lambda values: cv2.resize(values, (227, 227), interpolation=cv2.INTER_AREA),
    "inverted": lambda values: 1 - values,
}


def groups_of(pictures):
    levels = [with_dark_air(codes(values, 8).astype(np.uint16) * 257) for values in pictures]
    return copy_groups(
        [signature_of(each) for each in levels], [landmarks_of(find_tissue(each)) for each in levels]
    )


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_joined_to_its_own_original_only(change):
    films = [film(seed) for seed in range(5)]
    assert groups_of([*films, *map(CHANGES[change], films)]) == [*range(5), *range(5)]


def test_changed_copies_of_real_films_are_recognised():
    files = sorted(real_data("cbis-ddsm-mass/images").iterdir())[: len(CHANGES) * 3]
    films = [read_image(file).pixels for file in files]
    copies = [change(values) for change, values in zip([*CHANGES.values()] * 3, films, strict=True)]
    assert groups_of(films + copies) == [*range(len(films))] * 2


@pytest.mark.parametrize("shape", [(48, 48), (220, 150), (700, 500)])
def test_pictures_that_differ_only_by_noise_are_different(shape):
    assert groups_of(mammogram(seed, shape) for seed in range(20)) == list(range(20))


def test_smooth_pictures_that_differ_only_by_a_blob_are_different():
    rows, columns = np.ogrid[:256, :200]
    breast = np.sqrt(np.clip(1 - (columns / 170) ** 2 - (rows / 120 - 1) ** 2, 0, 1)) * 0.5
    blobs = [0.4 * np.exp(-((rows - y) ** 2 + (columns - 60) ** 2) / 100) for y in range(80, 160, 8)]
    assert groups_of(breast + blob for blob in blobs) == list(range(10))


@pytest.fixture
def rows_with_a_copy(tmp_path):
    rows = write_rows(tmp_path, 2)
    for name, values in (("first", film(0)), ("second", turned(film(0), 20))):
        write_image(tmp_path / f"{name}.png", values)
        rows.append({"image": f"{name}.png", "patient_id": name, "label": "benign"})
    return rows


def test_a_copy_under_another_patient_stops_with_the_ways_to_settle_it(tmp_path, rows_with_a_copy):
    with pytest.raises(UserError, match=r"(?s)--duplicates join.*first.png.*second.png"):
        ingest_rows(tmp_path, rows_with_a_copy)


def test_joined_patients_stay_together_in_a_study(tmp_path, rows_with_a_copy):
    joined = ingest_rows(tmp_path, rows_with_a_copy, "joined", duplicates="join")
    rows_with_a_copy[-1]["same_patient_as"] = "first"
    for dataset in (joined, ingest_rows(tmp_path, rows_with_a_copy, "declared")):
        assert list(join_samples({"a": dataset})[0]["patient"].factorize()[0]) == [0, 1, 2, 2]


def test_a_dropped_copy_is_listed_and_its_pixels_are_gone(tmp_path, rows_with_a_copy):
    dataset = ingest_rows(tmp_path, rows_with_a_copy, duplicates="drop")
    stored = [name for shard in dataset.shards("image") for name in shard.read()["id"].to_pylist()]
    assert (
        sorted(stored) == sorted(dataset.samples["image_id"]) == ["first.png", "images/0.png", "images/1.png"]
    )
    assert [each.what for each in dataset.card.excluded] == ["row 5"]


def test_roboflows_copies_share_a_patient_across_its_own_split(tmp_path):
    for number, label in enumerate(("benign", "malignant")):
        for copy, split in enumerate(("train", "train", "test")):
            name = f"in/{split}/{label}/img{number}_png.rf.{number}{copy}a7f3.jpg"
            write_image(tmp_path / name, turned(film(number), 15 * copy))
    samples = build_here("folders", tmp_path / "in", tmp_path / "out", file_is_patient=True).samples
    assert samples["patient_id"].value_counts().tolist() == [3, 3] and samples["split"].isna().all()
