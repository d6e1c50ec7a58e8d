import cv2
import numpy as np
import pandas as pd
import pytest
from sample_files import ingest_rows, mammogram, write_image, write_rows

from mammo_ray.errors import UserError
from mammo_ray.ingestion.audits import doubtful_ids, join_samples
from mammo_ray.ingestion.confounds import confound_notes


def test_a_resized_jpeg_under_another_patient_stops_the_ingest_even_when_skipping(tmp_path):
    rows = write_rows(tmp_path, 3)
    write_image(tmp_path / "copy.jpg", cv2.resize(mammogram(1), (200, 300)))
    with pytest.raises(UserError, match=r"(?s)two patients.*images/1.png \(patient p1\) and copy.jpg"):
        ingest_rows(tmp_path, [*rows, rows[0] | {"image": "copy.jpg"}], skip_bad=True)
    assert not (tmp_path / "dataset/card.json").exists()


def test_a_patient_on_two_sides_of_the_split_is_caught_under_any_spelling(tmp_path):
    first, second = write_rows(tmp_path, 2)
    rows = [first | {"patient_id": "007", "split": "train"}, second | {"patient_id": "7", "split": "test"}]
    with pytest.raises(UserError, match="patient 007 or 7: train and test"):
        ingest_rows(tmp_path, rows)


def test_spellings_and_conflicting_labels_are_kept_and_noted(tmp_path):
    first, second = (row | {"lesion_id": "mass"} for row in write_rows(tmp_path, 2))
    dataset = ingest_rows(tmp_path, [first | {"patient_id": "007"}, second | {"patient_id": "7"}])
    samples, notes = join_samples({"a": dataset})[0], dataset.card.notes
    assert [doubt.where for doubt in doubtful_ids(samples)] == ["007 and 7", "mass"]
    assert list(samples["label"]) == [0, 1] and samples["patient"].nunique() == 1
    assert any("different labels" in note for note in notes) and any("spellings" in note for note in notes)


@pytest.mark.parametrize(
    ("sources", "patients"),
    [((None, None), 1), (("a", None), 1), (("a", "a"), 1), (("a", "b"), 2), (("a", "b", None), 1)],
)
def test_one_id_is_one_patient_unless_the_sources_differ(tmp_path, sources, patients):
    datasets = {
        f"d{n}": ingest_rows(
            tmp_path, [write_rows(tmp_path, 1, n)[0] | {"patient_id": "7"}], f"d{n}", source_name=source
        )
        for n, source in enumerate(sources)
    }
    samples, _ = join_samples(datasets)
    assert samples["patient"].nunique() == patients and list(samples["dataset"]) == list(datasets)


@pytest.mark.parametrize(
    ("second", "sources", "rule"),
    [
        (lambda rows: rows[:2], (None, None), "same data"),
        (lambda rows: rows[1:], (None, None), "in two datasets"),
        (lambda rows: [rows[1] | {"patient_id": "other"}], (None, None), "under two patients"),
        (lambda rows: [rows[2] | {"patient_id": "p0", "split": "test"}], (None, None), "two sides"),
        (lambda rows: rows[2:], ("ddsm", "cbis-ddsm"), "subset of DDSM"),
    ],
)
def test_leaks_between_datasets(tmp_path, second, sources, rule):
    rows = [row | {"split": "train"} for row in write_rows(tmp_path, 3)]
    one = ingest_rows(tmp_path, rows[:2], "one", source_name=sources[0])
    other = ingest_rows(tmp_path, second(rows), "other", source_name=sources[1])
    with pytest.raises(UserError, match=rule):
        join_samples({"one": one, "other": other})


@pytest.mark.parametrize(
    ("column", "name"), [("vendor", "vendor"), ("dataset", "source dataset"), ("source_width", "image size")]
)
def test_a_confound_is_reported_and_chance_is_not(column, name):
    random = np.random.default_rng(0)
    labels = np.arange(200) % 2
    samples = pd.DataFrame({"patient": range(200), "label": labels, "source_height": 100})
    samples = samples.assign(
        source_width=random.integers(900, 1000, 200), vendor=random.choice(list("abcdefgh"), 200)
    )
    assert confound_notes(samples) == []
    telling = labels ^ (random.random(200) < 0.15)
    samples[column] = (
        samples["source_width"] + 200 * telling if column == "source_width" else telling.astype(str)
    )
    (note,) = confound_notes(samples)
    assert name in note


def test_a_mix_whose_source_gives_the_label_away_is_reported(tmp_path):
    rows = write_rows(tmp_path, 12)
    datasets = {name: ingest_rows(tmp_path, rows[start::2], name) for start, name in enumerate("ab")}
    assert any("source dataset alone predicts" in note for note in join_samples(datasets)[1])
