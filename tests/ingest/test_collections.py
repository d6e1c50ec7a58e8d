import plistlib

import cv2
import imagecodecs
import numpy as np
import openpyxl
import pytest
from sample_files import (
    HEIGHT,
    RADIUS,
    WIDTH,
    X,
    Y,
    assert_lesions_centred,
    codes,
    disc,
    mammogram,
    real_data,
    write_dicom,
    write_image,
    write_table,
)

from mammo_ray.errors import UserError
from mammo_ray.imaging.lesion import is_mask
from mammo_ray.imaging.reader import read_image
from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.formats import write_manifest
from mammo_ray.ingestion.listing import Options
from mammo_ray.ingestion.readers import ddsm
from mammo_ray.ingestion.readers.cbis_ddsm import read_case_tables
from mammo_ray.storage import Location


def ingest_both_ways(format, download, **options):
    """The dataset, after checking that the manifest written out for editing gives the same."""
    direct = build_here(format, download, download.parent / "direct", **options)
    manifest = Location.of(download.parent / "edit/manifest.csv")
    write_manifest(format, Location.of(download), manifest, **options)
    edited = build_here("manifest", manifest, download.parent / "edited")
    for field in ("fingerprint", "source", "label_from"):
        assert getattr(edited.card, field) == getattr(direct.card, field)
    return direct


def column(dataset, name):
    return list(dataset.samples[name])


def write_cbis(download, layout, findings):
    tables = {}
    for seed, (kind, split, patient, view, pathology) in enumerate(findings):
        case = f"{kind}-{split}_{patient}_LEFT_{view}"
        picture = mammogram(seed)
        mask = cv2.resize(disc() * 1.0, None, fx=0.87, fy=0.87).round() if seed == 1 else disc()
        crop = picture[Y - 15 : Y + 15, X - 15 : X + 15]
        first, second = (mask, crop) if seed % 2 else (crop, mask)
        for number, (folder, series, values) in enumerate(
            [
                (case, f"1.3.{seed}.1", picture),
                (f"{case}_1", f"1.3.{seed}.2", first),
                (f"{case}_1", f"1.3.{seed}.2", second),
            ]
        ):
            if layout == "jpeg":
                write_image(download / f"jpeg/{series}/{number}-123.jpg", values)
                continue
            path = {
                "classic": f"10-04-2016-DDSM-09887/1-cropped images-2618{number}/00000{number % 2}.dcm",
                "descriptive": f"09-06-2017-DDSM-NA-65566/1.000000-ROI mask images-91132/1-{number}.dcm",
            }[layout]
            write_dicom(download / "CBIS-DDSM" / folder / path, codes(values, 16), 16, PatientID=folder)
        name = f"{kind.lower()}_case_description_{'train' if split == 'Training' else 'test'}_set.csv"
        tables.setdefault(name, []).append(
            {
                "patient_id": patient,
                "breast_density" if kind == "Mass" else "breast density": 3,
                "left or right breast": "LEFT",
                "image view": view,
                "abnormality id": 1,
                "abnormality type": "mass" if kind == "Mass" else "calcification",
                "assessment": 4,
                "pathology": pathology,
                "image file path": f"{case}/1.2/1.3.{seed}.1/000000.dcm",
                "cropped image file path": f"{case}_1/1.2/1.3.{seed}.2/000000.dcm",
                "ROI mask file path": f"{case}_1/1.2/1.3.{seed}.2/000001.dcm\n",
            }
        )
    for name, rows in tables.items():
        write_table(download / "csv" / name, rows)
    return download


CBIS = [
    ("Mass", "Training", "P_00001", "CC", "MALIGNANT"),
    ("Mass", "Training", "P_00001", "MLO", "MALIGNANT"),
    ("Mass", "Test", "P_00016", "CC", "BENIGN_WITHOUT_CALLBACK"),
    ("Calc", "Training", "P_00016", "CC", "BENIGN"),
    ("Calc", "Training", "P_00020", "CC", "BENIGN"),
]


@pytest.mark.parametrize("layout", ["classic", "descriptive", "jpeg"])
def test_cbis_ddsm(tmp_path, layout):
    dataset = ingest_both_ways("cbis-ddsm", write_cbis(tmp_path / "download", layout, CBIS))
    assert column(dataset, "patient_id") == ["P_00001", "P_00001", "P_00016"]
    assert (column(dataset, "label"), column(dataset, "split")) == ([1, 1, 0], ["train", "train", "test"])
    assert (dataset.card.counts.lesions, dataset.card.source) == (2, "cbis-ddsm")
    assert_lesions_centred(dataset)


def test_cbis_ddsm_with_calcifications_keeps_the_test_patients_out_of_training(tmp_path):
    download = write_cbis(tmp_path / "download", "jpeg", CBIS)
    dataset = build_here("cbis-ddsm", download, tmp_path / "dataset", all_findings=True)
    assert column(dataset, "patient_id") == ["P_00001", "P_00001", "P_00016", "P_00020"]
    assert set(column(dataset, "density")) == {"3"} and len(dataset.card.excluded) == 1


def test_official_cbis_ddsm_tables_and_crops():
    place = Location.of(real_data("cbis-ddsm-tables"))

    def patients(rows, split):
        return [row["patient_id"] for row in rows if row["split"] == split]

    masses, everything = (read_case_tables(place, place.files(), flag) for flag in (False, True))
    train, test = patients(masses, "train"), patients(masses, "test")
    assert (len(train), len(test), len(set(train)), len(set(test))) == (1318, 378, 691, 201)
    assert len(set(patients(everything, "train")) & set(patients(everything, "test"))) == 31
    assert not any(is_mask(read_image(file).levels) for file in real_data("cbis-ddsm-crops").rglob("*.dcm"))


SCANNERS = {
    ("A", "DBA"): lambda density: 10 ** (4.80662 - 1.07553 * density),
    ("A", "HOWTEK"): lambda density: (3.789 - density) / 0.00094568,
    ("D", "HOWTEK"): lambda density: (3.96604 - density) / 0.00099056,
    ("B", "LUMISYS"): lambda density: 4096.99 - 1009.01 * density,
}


def abnormality(number, kind, pathology):
    # Right, down, up and right, up, left: lopsided, so that a wrong direction moves its box.
    chain = "2 " * 8 + "4 " * 16 + "1 " * 8 + "0 " * 8 + "6 " * 16
    return (
        f"ABNORMALITY {number} \nLESION_TYPE CALCIFICATION TYPE AMORPHOUS\n{kind}\t\nASSESSMENT 4\n"
        f"SUBTLETY 3\nPATHOLOGY\t{pathology} \nTOTAL_OUTLINES 2 \n"
        f"BOUNDARY\n{X - RADIUS} {Y - RADIUS} {chain}#\nCORE\n1 1 2 4 #\n"
    )


def write_ddsm_case(download, letter, scanner, number):
    folder = download / f"cancer_01/case{number}"
    folder.mkdir(parents=True)
    ics = f"\nics_version 1.0\nDENSITY 2\nDIGITIZER {scanner} 43.5\nSEQUENCE\n"
    for seed, view in enumerate(("LEFT_CC", "LEFT_MLO", "RIGHT_CC"), 3 * number):
        stem = folder / f"{letter}_{number}_1.{view}"
        grey = np.rint(SCANNERS[letter, scanner](3 - 2.95 * mammogram(seed))).astype(np.uint16)
        swapped = grey.reshape(WIDTH, HEIGHT) if view == "LEFT_MLO" else grey
        stream = imagecodecs.jpeg8_encode(
            swapped, lossless=True, bitspersample=16 if scanner == "DBA" else 12
        )
        stem.with_name(f"{stem.name}.LJPEG").write_bytes(stream)
        marked = "OVERLAY" if "LEFT" in view else "NON_OVERLAY"
        ics += f"{view} LINES {HEIGHT} PIXELS_PER_LINE {WIDTH} BITS_PER_PIXEL 12 RESOLUTION 435 {marked}\n"
        if marked == "OVERLAY":
            mass = "LESION_TYPE MASS SHAPE OVAL MARGINS SPICULATED"
            findings = [(1, mass, "MALIGNANT"), (2, "", "BENIGN"), (3, mass, "UNPROVEN")]
            text = "TOTAL_ABNORMALITIES 1\n" + "".join(abnormality(*finding) for finding in findings)
            stem.with_name(f"{stem.name}.OVERLAY").write_text(text)
    (folder / f"{letter}-{number}-1.ics").write_text(ics)
    return folder


@pytest.mark.parametrize(("letter", "scanner"), SCANNERS)
def test_every_ddsm_scanner_gives_the_same_picture(tmp_path, letter, scanner):
    folder = write_ddsm_case(tmp_path, letter, scanner, 4000)
    scan = read_image(folder / f"{letter}_4000_1.LEFT_MLO.LJPEG")
    np.testing.assert_allclose(scan.pixels, mammogram(12001), atol=2e-3)
    assert scan.spacing_mm == (0.435, 0.435)


def test_ddsm(tmp_path):
    folder = write_ddsm_case(tmp_path / "download", "D", "HOWTEK", 4000)
    dataset = ingest_both_ways("ddsm", tmp_path / "download")
    assert (column(dataset, "patient_id"), column(dataset, "view")) == (["D_4000"] * 2, ["CC", "MLO"])
    assert (dataset.card.counts.lesions, column(dataset, "margins")) == (1, ["SPICULATED"] * 2)
    assert sum("UNPROVEN" in exclusion.reason for exclusion in dataset.card.excluded) == 2
    assert_lesions_centred(dataset)

    (folder / "D_4000_1.LEFT_CC.OVERLAY").unlink()
    with pytest.raises(UserError, match="OVERLAY file is missing"):
        build_here("ddsm", tmp_path / "download", tmp_path / "incomplete")


INBREAST = [
    (20586908, "6c613a14b80a8591", "CC", "4a"),
    (20586934, "6c613a14b80a8591", "ML", "4a"),
    (22678622, "61b13c59bcba149e", "CC", 1),
]


def write_inbreast(download, table):
    for seed, (image, patient, view, _) in enumerate(INBREAST):
        write_dicom(
            download / f"AllDICOMs/{image}_{patient}_MG_R_{view}_ANON.dcm", codes(mammogram(seed), 14), 14
        )
    (download / "AllXML").mkdir()
    points = [(X - RADIUS, Y), (X, Y - RADIUS), (X + RADIUS, Y), (X, Y + RADIUS)]
    regions = [
        {"Name": "Calcification", "Center": "(0, 0, 0)", "Point_px": ["(5.0, 5.0)"]},
        {"Name": "Mass", "Center": "(0, 0, 0)", "Point_px": [f"({x}.0, {y}.0)" for x, y in points]},
    ]
    for image, *_ in INBREAST[:2]:
        (download / f"AllXML/{image}.xml").write_bytes(plistlib.dumps({"Images": [{"ROIs": regions}]}))
    lines = [
        ["Patient ID", "Patient age", "Laterality", "View", "Acquisition date", "File Name", "ACR", "Bi-Rads"]
    ]
    lines += [["removed", "removed", "R", v.replace("ML", "MLO"), 201001, i, 2, b] for i, _, v, b in INBREAST]
    if table == "csv":
        (download / "INbreast.csv").write_text("\n".join(";".join(map(str, line)) for line in lines))
        return download
    book = openpyxl.Workbook()
    for line, mass in zip([*lines, [None] * 8], ["Mass ", "X", "X", None, 2], strict=True):
        book.active.append([*line, mass])
    book.create_sheet("private").append(["File Name", "Bi-Rads", "Name"])
    book.save(download / "INbreast.xls")
    return download


@pytest.mark.parametrize("table", ["csv", "xls"])
def test_inbreast(tmp_path, table):
    dataset = ingest_both_ways("inbreast", write_inbreast(tmp_path / "download", table))
    assert column(dataset, "patient_id") == [patient for _, patient, *_ in INBREAST]
    assert (column(dataset, "label"), column(dataset, "has_lesion")) == ([1, 1, 2], [True, True, False])
    assert (dataset.card.counts.lesions, dataset.card.label_from) == (1, ["birads"])
    assert any("not biopsy results" in note for note in dataset.card.notes)
    assert_lesions_centred(dataset)
    masses = build_here("inbreast", tmp_path / "download", tmp_path / "masses", masses_only=True)
    assert masses.card.counts.images == 2


def test_inbreasts_other_findings_are_no_benign_masses(tmp_path):
    table = write_inbreast(tmp_path / "download", "csv") / "INbreast.csv"
    table.write_text(table.read_text()[:-1] + "2")
    assert column(build_here("inbreast", table.parent, tmp_path / "masses"), "finding") == ["mass", "mass"]
    everything = build_here("inbreast", table.parent, tmp_path / "all", all_findings=True)
    assert column(everything, "finding") == ["mass", "mass", "other"]


def test_ddsm_views_that_number_their_masses_in_opposite_order(tmp_path):
    ics, chain = "DIGITIZER LUMISYS LASER\n", " ".join(code for code in "2460" for _ in range(20))
    for view, verdicts in (("CC", ("BENIGN", "MALIGNANT")), ("MLO", ("MALIGNANT", "BENIGN"))):
        ics += f"LEFT_{view} LINES 400 PIXELS_PER_LINE 300 BITS_PER_PIXEL 12 RESOLUTION 50 OVERLAY\n"
        findings = [
            f"ABNORMALITY {n}\nLESION_TYPE MASS\nPATHOLOGY {verdict}\nBOUNDARY\n50 {100 * n} {chain} #\n"
            for n, verdict in enumerate(verdicts, 1)
        ]
        (tmp_path / f"C_0001_1.LEFT_{view}.OVERLAY").write_text("".join(findings))
        (tmp_path / f"C_0001_1.LEFT_{view}.LJPEG").touch()
    (tmp_path / "C-0001-1.ics").write_text(ics)
    rows = ddsm.read(Location.of(tmp_path), Options()).rows
    assert (
        sorted((row["lesion_id"][-1], row["label"][0]) for row in rows) == [("1", "B")] * 2 + [("2", "M")] * 2
    )


def write_mias(download, preface=""):
    for film, x in ((1, 300), (2, 20), (5, 300), (6, 300)):
        write_image(download / f"all-mias/mdb{film:03d}.pgm", mammogram(film, (1024, 1024), x, 400, 18))
    (download / "Info.txt").write_text(
        f"{preface}mdb001 G CIRC B 300 624 18\nmdb001 G SPIC M 300 624 30 \nmdb002 G MISC M 20 624 40\n"
        "mdb003 D NORM \nmdb004 D CALC M 1 2 3\nmdb005 F CIRC B\nmdb006 F MISC M *NOTE 3*\n"
    )
    return download


@pytest.mark.parametrize(
    "preface", ["", "REFNUM BG CLASS SEVERITY X Y RADIUS\n", "Notes:\nmdb001 has a label.\n\n"]
)
def test_mias(tmp_path, preface):
    download = write_mias(tmp_path / "download", preface)
    dataset = (
        ingest_both_ways("mias", download) if not preface else build_here("mias", download, tmp_path / "out")
    )
    assert column(dataset, "patient_id") == ["mias-001"] * 3 + ["mias-003"] * 2
    assert (column(dataset, "label"), column(dataset, "laterality")) == ([0, 1, 1, 0, 1], list("RRLRL"))
    assert column(dataset, "has_lesion") == [True] * 3 + [False] * 2 and len(dataset.card.excluded) == 2
    assert_lesions_centred(dataset)


def write_folders(download, names):
    for seed, name in enumerate(names):
        write_image(download / name, mammogram(seed))
    return download


def test_augmented_copies_share_their_patient_and_a_repeated_folder_is_left_out(tmp_path):
    names = {
        "DDSM/Benign Masses/D1_A_1177_1.RIGHT_CC (3).png": "A_1177",
        "DDSM/Benign Masses/D1_A_1177_1.RIGHT_CC (4).png": "A_1177",
        "INbreast/Malignant Masses/20586908 (3).png": "6c613a14b80a8591",
        "MIAS/Malignant Masses/mdb001 (2).png": "mias-001",
        "MIAS/Malignant Masses/mdb002.png": "mias-001",
    }
    download = write_folders(tmp_path / "download", names)
    write_image(download / "Mixed/Malignant Masses/mdb002.png", mammogram(4))
    with pytest.raises(UserError, match=r"(?s)does not tell its patient.*20586908"):
        build_here("folders", download, tmp_path / "unknown")
    dataset = ingest_both_ways("folders", download, table=write_inbreast(tmp_path / "originals", "csv"))
    assert (column(dataset, "patient_id"), column(dataset, "label")) == (
        list(names.values()),
        [0, 0, 1, 1, 1],
    )
    assert len(dataset.card.excluded) == 1 and any("augmented" in note for note in dataset.card.notes)


@pytest.mark.parametrize(
    ("options", "patients"),
    [({"patient_pattern": r"case(\d+)"}, 2), ({"table": "ids.csv"}, 2), ({"file_is_patient": True}, 3)],
)
def test_folders_take_the_patient_from_the_user(tmp_path, monkeypatch, options, patients):
    names = ["benign/case1_cc.png", "benign/case1_mlo.png", "malignant/case2_cc.png"]
    monkeypatch.chdir(tmp_path)
    write_table(
        tmp_path / "ids.csv",
        [{"image": name.split("/")[1], "patient_id": name.split("_")[0]} for name in names],
    )
    assert (
        build_here("folders", write_folders(tmp_path / "in", names), "out", **options).card.counts.patients
        == patients
    )


@pytest.mark.parametrize(
    ("names", "patients", "splits"),
    [
        (["Test/benign/1.png", "train/benign/1.png", "val/benign/2.png"], 3, ["test", "train", "validation"]),
        (["test/benign/a (2).png", "train/benign/a.png", "train/benign/b.png"], 2, [None] * 3),
    ],
)
def test_train_and_test_folders_are_followed_unless_they_share_a_patient(tmp_path, names, patients, splits):
    dataset = build_here(
        "folders", write_folders(tmp_path / "in", names), tmp_path / "out", file_is_patient=True
    )
    assert (dataset.card.counts.patients, column(dataset, "split")) == (patients, splits)


def test_ddsm_is_known_in_a_mix_and_under_another_source(tmp_path):
    names = ["a/benign/D1_A_1177_1.RIGHT_CC.png", "a/benign/mdb001.png", "b/benign/P_00001_LEFT_CC.png"]
    write_folders(tmp_path, names)
    mix = build_here("folders", tmp_path / "a", tmp_path / "mix")
    renamed = build_here("folders", tmp_path / "b", tmp_path / "renamed", source_name="ours")
    assert "subset of DDSM" in mix.card.ids.blind_spot(renamed.card.ids)


def test_an_edited_manifest_is_not_overwritten(tmp_path):
    download = Location.of(write_folders(tmp_path / "in", ["benign/mdb001.png"]))
    (tmp_path / "edited.csv").write_text("mine")
    with pytest.raises(UserError, match="perhaps your edits"):
        write_manifest("folders", download, Location.of(tmp_path / "edited.csv"))
    assert (tmp_path / "edited.csv").read_text() == "mine"
