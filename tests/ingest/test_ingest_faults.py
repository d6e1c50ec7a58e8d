import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from sample_files import ingest_rows, mammogram, write_image, write_rows, write_table

from mammo_ray.datasets.store import is_dataset, open_dataset
from mammo_ray.errors import UserError
from mammo_ray.ingestion import shards
from mammo_ray.ingestion.building import build, build_here
from mammo_ray.storage import Location


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are decoded from here on."""
    names, extract = [], shards.extract
    monkeypatch.setattr(shards, "extract", lambda case: names.append(case.file.name) or extract(case))
    return names


def stored_ids(folder, unit="image"):
    return sorted(pq.read_table(folder / unit)["id"].to_pylist())


def truncate(file):
    file.write_bytes(file.read_bytes()[:2000])


def test_after_a_bad_file_is_mended_only_it_is_decoded(tmp_path, decoded):
    rows = write_rows(tmp_path, 9)
    truncate(tmp_path / "images/5.png")
    write_image(tmp_path / "images/7.png", np.zeros((220, 150)))
    with pytest.raises(UserError, match=r"(?s)truncated.*row 7: .*5.png.*blank.*row 9: .*7.png"):
        ingest_rows(tmp_path, rows)
    with pytest.raises(UserError, match="has not finished"):
        open_dataset(tmp_path / "dataset")

    for number in (5, 7):
        write_image(tmp_path / f"images/{number}.png", mammogram(number))
    decoded.clear()
    resumed = ingest_rows(tmp_path, rows)
    assert decoded == ["5.png", "7.png"]
    assert resumed.card.fingerprint == ingest_rows(tmp_path, rows, "undisturbed").card.fingerprint
    assert stored_ids(tmp_path / "dataset") == [row["image"] for row in rows]


def test_a_bad_file_can_be_skipped_and_is_then_on_the_card(tmp_path):
    rows = write_rows(tmp_path, 3)
    truncate(tmp_path / "images/1.png")
    card = ingest_rows(tmp_path, rows, skip_bad=True).card
    assert card.counts.samples == 2 and [exclusion.what for exclusion in card.excluded] == ["row 3"]


def test_an_interrupted_ingest_continues_and_drops_what_was_withdrawn_or_replaced(tmp_path, decoded):
    rows = write_rows(tmp_path, 16)

    def interrupted(function, batches, title):
        yield from map(function, batches[:3])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build("manifest", write_table(tmp_path / "dataset.csv", rows), tmp_path / "dataset", interrupted)
    assert not is_dataset(Location.of(tmp_path / "dataset"))

    del rows[0]
    write_image(tmp_path / "images/4.png", mammogram(99))
    rows[8]["label"] = "benign"
    decoded.clear()
    resumed = ingest_rows(tmp_path, rows)
    assert "4.png" in decoded and not {"8.png", "9.png", "10.png", "11.png"} & set(decoded)
    assert stored_ids(tmp_path / "dataset", "roi") == sorted(row["image"] for row in rows)
    assert resumed.card.fingerprint == ingest_rows(tmp_path, rows, "undisturbed").card.fingerprint


def test_repeating_does_nothing_and_other_input_never_overwrites(tmp_path, decoded):
    rows = write_rows(tmp_path, 3)
    first = ingest_rows(tmp_path, rows[:2])
    before = {file: file.read_bytes() for file in first.location.files()}
    decoded.clear()
    assert ingest_rows(tmp_path, rows[:2]).card == first.card
    for other in (rows, [rows[0], rows[1] | {"label": "benign"}]):
        with pytest.raises(UserError, match="never overwritten"):
            ingest_rows(tmp_path, other)
    assert decoded == [] and {file: file.read_bytes() for file in first.location.files()} == before


@pytest.mark.parametrize("target", ["images", "images/0.png"])
def test_an_unrelated_folder_or_file_is_left_alone(tmp_path, target):
    manifest = write_table(tmp_path / "manifest.csv", write_rows(tmp_path, 1))
    with pytest.raises(UserError, match="exists and is not a dataset"):
        build_here("manifest", manifest, tmp_path / target)
    assert [file.name for file in (tmp_path / "images").iterdir()] == ["0.png"]


def test_missing_and_incomplete_datasets_are_explained(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        open_dataset(tmp_path / "dataset")
    dataset = ingest_rows(tmp_path, write_rows(tmp_path, 1))
    dataset.shards("roi")[0].file.remove()
    with pytest.raises(UserError, match="missing or damaged"):
        dataset.read_pictures("roi", ["images/0.png"])


@pytest.mark.parametrize(
    ("format", "options", "rule"),
    [
        ("cbis", {}, "not a format"),
        ("mias", {"min_size": 9}, "not take --min-size"),
        ("cells", {"per_line": 0}, "--per-line 0"),
    ],
)
def test_wrong_formats_and_options(tmp_path, format, options, rule):
    with pytest.raises(UserError, match=rule):
        build_here(format, tmp_path, tmp_path / "dataset", **options)


def test_opening_a_dataset_imports_nothing_heavy():
    heavy = {"torch", "ray", "pydicom", "sklearn", "matplotlib", "cv2"}
    script = f"import sys, mammo_ray.ingestion.audits; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
