import numpy as np
import openpyxl
import pytest
from sample_files import (
    BOX,
    RADIUS,
    X,
    Y,
    assert_lesions_centred,
    codes,
    disc,
    ingest_rows,
    mammogram,
    write_dicom,
    write_image,
    write_rows,
)

from mammo_ray.errors import UserError
from mammo_ray.ingestion import tables
from mammo_ray.ingestion.building import build_here
from mammo_ray.storage import Location

CLEAN = """image,patient_id,label,x,y,w,h,spacing_x_mm,spacing_y_mm,size
images/0.png,22678622,benign,37.5,62,17,17,0.5,0.75,1.5
images/1.png,007,malignant,37,62.25,17,17,0.5,0.75,2
"""
SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace(",png", ".png"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Masses, 2024\n\n" + CLEAN,
    "case": CLEAN.replace("image,patient_id,label", "Image,Patient ID,LABEL").replace("benign", "Benign"),
    "spaces": CLEAN.replace(",", " , "),
    "backslashes": CLEAN.replace("images/", ".\\images\\"),
    "letters": CLEAN.replace("benign", "B").replace("malignant", "m"),
    "digits": CLEAN.replace("benign", "0").replace("malignant", "1.0"),
    "no callback": CLEAN.replace("benign", "BENIGN_WITHOUT_CALLBACK"),
    "float ids": CLEAN.replace("22678622", "22678622.0"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifests")
    write_rows(folder, 2)
    return folder


def ingest_text(folder, name, text):
    (folder / f"{name}.csv").write_bytes(text.encode())
    return build_here("manifest", folder / f"{name}.csv", folder / name)


@pytest.fixture(scope="module")
def clean(folder):
    return ingest_text(folder, "clean", CLEAN)


def test_ids_are_text_and_other_columns_are_kept(clean):
    assert list(clean.samples["patient_id"]) == ["22678622", "007"]
    assert list(clean.samples["label"]) == [0, 1]
    assert (clean.card.kept_columns, list(clean.samples["size"])) == (["size"], ["1.5", "2"])
    assert clean.samples["split"][0] is None


@pytest.mark.parametrize("name", SAVED_AS)
def test_same_dataset_however_the_table_was_saved(folder, clean, name):
    assert ingest_text(folder, name, SAVED_AS[name]).card.fingerprint == clean.card.fingerprint


def test_excel_gives_the_same_dataset(folder, clean):
    book = openpyxl.Workbook()
    book.active.append(["Masses"])
    for line in CLEAN.splitlines():
        book.active.append([float(c) if c[0].isdigit() and c != "007" else c for c in line.split(",")])
    book.save(folder / "book.xlsx")
    assert (
        build_here("manifest", folder / "book.xlsx", folder / "book").card.fingerprint
        == clean.card.fingerprint
    )


def test_fingerprint_follows_content_and_not_place(tmp_path, clean):
    write_rows(tmp_path, 2)
    absolute = CLEAN.replace("images/", f"{tmp_path}/images/")
    assert ingest_text(tmp_path, "moved", absolute).card.fingerprint == clean.card.fingerprint
    write_image(tmp_path / "images/1.png", mammogram(99))
    assert ingest_text(tmp_path, "changed", CLEAN).card.fingerprint != clean.card.fingerprint


def test_all_problems_are_listed_together_before_anything_is_written(tmp_path):
    faults = {
        "there is no such file": {"image": "images/gone.png"},
        "outside the image": {"x": 145},
        "`patient_id` is empty": {"patient_id": ""},
        "must be benign or malignant": {"label": "probably"},
        "give all of x, y, w, h": {"h": ""},
        "`y` must be a number": {"y": "top"},
        "decimal or thousands": {"x": "1,234"},
        "must be in pixels": {"w": 0.2, "h": 0.1},
        "in millimetres": {"spacing_x_mm": 70, "spacing_y_mm": 70},
        "rounded `patient_id`": {"patient_id": "2.26786E+07"},
        "train, validation or test": {"split": "dev"},
        "L or R": {"laterality": "both"},
    }
    sound = write_rows(tmp_path, len(faults) + 1)
    rows = [row | fault for row, fault in zip(sound, [*faults.values(), {}], strict=True)]
    with pytest.raises(UserError) as refusal:
        ingest_rows(tmp_path, rows)
    lines = str(refusal.value).lower().splitlines()
    for number, rule in enumerate(faults, 2):
        place = next(place for place, line in enumerate(lines) if rule.lower() in line)
        assert lines[place + 1].split(":")[0].strip() == f"row {number}"
    assert not (tmp_path / "dataset").exists()

    card = ingest_rows(tmp_path, rows, skip_bad=True).card
    assert card.counts.samples == 1
    assert [exclusion.what for exclusion in card.excluded] == [f"row {n + 2}" for n in range(len(faults))]
    assert not any("gone.png" in exclusion.reason for exclusion in card.excluded)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({}, "repeats an image"),
        ({"patient_id": "other"}, "under two patients"),
        ({"image": "images/1.png", "sample_id": "images/0.png"}, "more than one row"),
    ],
)
def test_rows_that_contradict_each_other(tmp_path, change, rule):
    first = write_rows(tmp_path, 2)[0]
    with pytest.raises(UserError, match=rule):
        ingest_rows(tmp_path, [first, first | change])


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("file,patient,label\na,b,c\n", "image, patient_id, label. It has file, patient, label"),
        ("image,patient_id,label\n", "no rows"),
        ("image,patient_id,label,Label\na,b,0,1\n", "more than one column called label"),
        ("image,patient_id,label\na,b,0,1\n", "more cells than the header"),
        ('image,patient_id,label,note\na,b,0,"open\nc,d,1,\n', "never closed"),
        ("image,patient_id,label\n" + "a,b,0\n" * 11, "limit of 10 rows"),
    ],
)
def test_unusable_tables(tmp_path, monkeypatch, text, rule):
    monkeypatch.setattr(tables, "MAX_ROWS", 10)
    with pytest.raises(UserError, match=rule):
        ingest_text(tmp_path, "table", text)


def test_boxes_centres_masks_and_outlines_all_find_the_lesion(tmp_path):
    write_image(tmp_path / "mask.png", disc())
    write_image(tmp_path / "mask.jpg", disc())
    centre = {"center_x": X + 0.5, "center_y": Y + 0.5}
    outline = {"outline": f"{X - RADIUS} {Y} {X} {Y - RADIUS} {X + RADIUS} {Y} {X} {Y + RADIUS}"}
    positions = [
        BOX,
        centre | {"radius": RADIUS},
        centre,
        {"mask": "mask.png"},
        {"mask": "mask.jpg"},
        outline,
        {},
    ]
    rows = [
        row | dict.fromkeys(BOX, "") | position
        for row, position in zip(write_rows(tmp_path, len(positions)), positions, strict=True)
    ]
    dataset = ingest_rows(tmp_path, rows)
    assert list(dataset.samples["has_lesion"]) == [True] * 6 + [False]
    assert_lesions_centred(dataset, within=0.3)
    assert any("centre and no size" in note for note in dataset.card.notes)

    stored = {row["id"]: row for file in dataset.shards("roi") for row in file.read().to_pylist()}
    assert stored["images/0.png"]["outline"] is None
    corners = np.frombuffer(stored["images/3.png"]["outline"], "<f4").reshape(-1, 2)
    assert np.hypot(*(corners - stored["images/3.png"]["width"] / 2).T) == pytest.approx(RADIUS, abs=1)


def test_lesion_ids_that_repeat_between_patients_or_breasts_are_told_apart(tmp_path):
    owners = [("a", "L"), ("a", "L"), ("a", "R"), ("b", "L")]
    rows = [
        row | {"patient_id": patient, "laterality": side, "lesion_id": "1"}
        for row, (patient, side) in zip(write_rows(tmp_path, 4), owners, strict=True)
    ]
    assert list(ingest_rows(tmp_path, rows).samples["lesion_id"].factorize()[0]) == [0, 0, 1, 2]


def test_kept_columns_cannot_take_a_reserved_name(tmp_path):
    rows = [row | {"Score": "a", "user_score": "b", "intensity": "c"} for row in write_rows(tmp_path, 1)]
    dataset = ingest_rows(tmp_path, rows)
    kept = dataset.samples.loc[0, dataset.card.kept_columns].to_dict()
    assert kept == {"user_user_score": "a", "user_score": "b", "user_intensity": "c"}


def test_spacing_comes_from_the_manifest_only_where_the_file_has_none(tmp_path):
    rows = [row | {"spacing_x_mm": 0.8, "spacing_y_mm": 0.6} for row in write_rows(tmp_path, 2)]
    write_dicom(tmp_path / rows[0]["image"], codes(mammogram(0)), PixelSpacing=[0.5, 0.5])
    assert list(ingest_rows(tmp_path, rows).samples["spacing_mm"]) == pytest.approx([0.5, 0.7])


def test_text_written_for_a_spreadsheet_stays_text_and_reads_back(tmp_path):
    row = {"image": "=1+1", "note": "@home", "x": "-3.5"}
    (tmp_path / "a.csv").write_bytes(tables.csv_bytes([row]))
    assert "'=1+1,'@home,-3.5" in (tmp_path / "a.csv").read_text()
    assert tables.read_table(Location.of(tmp_path / "a.csv"), ["image"])[0].cells == row


@pytest.mark.parametrize("values", [(255, 255), (1, 2)])
def test_a_mask_of_two_lesions_needs_a_box(tmp_path, values):
    write_image(tmp_path / "mask.png", (values[0] * disc() + values[1] * disc(y=Y + 60)) / 255)
    (row,) = write_rows(tmp_path, 1)
    assert_lesions_centred(ingest_rows(tmp_path, [row | {"mask": "mask.png"}], "boxed"))
    with pytest.raises(UserError, match="separate lesions"):
        ingest_rows(tmp_path, [row | dict.fromkeys(BOX, "") | {"mask": "mask.png"}])


def test_the_headers_side_keeps_the_first_lesions_of_two_breasts_apart(tmp_path):
    for number, side in enumerate("LLR"):
        write_dicom(tmp_path / f"{number}.dcm", codes(mammogram(number)), ImageLaterality=side)
    rows = [{"image": f"{n}.dcm", "patient_id": "a", "label": "M", "lesion_id": 1, **BOX} for n in range(3)]
    assert list(ingest_rows(tmp_path, rows).samples["lesion_id"]) == ["L/1", "L/1", "R/1"]
