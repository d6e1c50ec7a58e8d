"""Files and rows that could be read wrongly without a word, and ordinary ones that must not be refused."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from sample_files import (
    BOX,
    codes,
    ingest_rows,
    item,
    mammogram,
    write_dicom,
    write_image,
    write_rows,
    write_table,
)

from mammo_ray.errors import UserError
from mammo_ray.imaging.breast import crop_breast
from mammo_ray.imaging.reader import read_image
from mammo_ray.ingestion.building import build_here

CLEAN = mammogram()
NO_BOX = dict.fromkeys(BOX, "")


@pytest.mark.parametrize(
    ("position", "cause"),
    [
        ({"center_x": 0.3, "center_y": 0.32}, "fractions"),
        ({"outline": "0.2 0.3 0.3 0.3 0.3 0.4"}, "fractions"),
        ({"x": 0.25, "y": 0.28, "w": 0.11, "h": 0.08}, "fractions"),
        ({"x": 5, "y": 45, "w": 11, "h": 8}, "percent"),
        ({"center_x": 10, "center_y": 50}, "percent"),
    ],
)
def test_positions_in_another_unit_are_refused_with_the_cause(tmp_path, position, cause):
    write_image(tmp_path / "a.png", mammogram(shape=(880, 600)))
    with pytest.raises(UserError, match=cause):
        ingest_rows(tmp_path, [{"image": "a.png", "patient_id": "a", "label": "M", **position}])


def test_a_mirrored_box_in_foggy_air_is_refused(tmp_path):
    (row,) = write_rows(tmp_path, 1)
    write_image(
        tmp_path / row["image"], np.maximum(CLEAN, np.random.default_rng(0).normal(0.06, 0.004, CLEAN.shape))
    )
    assert ingest_rows(tmp_path, [row], "sound").card.counts.lesions == 1
    with pytest.raises(UserError, match="black background"):
        ingest_rows(tmp_path, [row | {"x": 120}])


def test_a_box_a_fifth_past_the_chest_wall_is_clipped(tmp_path):
    rows = [write_rows(tmp_path, 1)[0] | {"x": -8, "y": 90, "w": 40, "h": 30}]
    assert ingest_rows(tmp_path, rows).samples.loc[0, list("xywh")].tolist() == [0, 90, 32, 30]


def test_a_negative_is_inverted_and_a_white_border_is_not(tmp_path):
    plain = read_image(write_image(tmp_path / "a.png", CLEAN)).pixels
    np.testing.assert_allclose(
        read_image(write_image(tmp_path / "b.png", 1 - CLEAN)).pixels, plain, atol=1 / 255
    )
    for values in (CLEAN, CLEAN[60:160, :70]):
        framed = np.pad(values, 30, constant_values=1)
        np.testing.assert_allclose(
            read_image(write_image(tmp_path / "c.png", framed)).pixels, framed, atol=1 / 255
        )


def test_dim_tissue_beside_bright_muscle_is_kept():
    rows, columns = np.ogrid[: len(CLEAN), : CLEAN.shape[1]]
    levels = codes(np.where(columns + rows / 3 < 35, 0.9, CLEAN * 0.08), 16)
    assert np.count_nonzero(crop_breast(levels, None)[0].pixels) == np.count_nonzero(levels)


def test_a_label_that_touches_the_skin_is_blanked():
    film = CLEAN.copy()
    film[14:44, 68:90] = 1
    assert (crop_breast(codes(film, 16), None)[0].pixels == 65535).sum() < 20


def test_a_bare_crop_is_stored_whole(tmp_path):
    write_image(tmp_path / "a.png", CLEAN[50:90, 25:65])
    row = {"image": "a.png", "patient_id": "a", "label": "M", "x": 5, "y": 5, "w": 30, "h": 30}
    (stored,) = ingest_rows(tmp_path, [row]).read_pictures("image", ["a.png"]).values()
    np.testing.assert_array_equal(stored.pixels, read_image(tmp_path / "a.png").levels)


def lut(entries):
    table = item()
    table.add_new("LUTDescriptor", "US", [len(entries), 0, 16])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return table


WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}
J2K = {
    "syntax": uid.JPEG2000Lossless,
    "stream": imagecodecs.jpeg2k_encode(codes(CLEAN), 0, codecformat="j2k"),
}


@pytest.mark.parametrize(
    "written",
    [
        {"bits": 10, **J2K, **WINDOW},
        {"VOILUTSequence": [lut(np.arange(256) * 257)], **WINDOW},
        {"VOILUTSequence": [lut(np.arange(256) * 257)]},
        {"bits": 16},
        {"bits": 16, "WindowCenter": 32768, "WindowWidth": 65536},
    ],
    ids=["deeper stream", "LUT misses", "LUT misses, no window", "12 bits of 16", "window for 16 bits"],
)
def test_a_header_that_does_not_fit_its_pixels(tmp_path, written):
    pixels = read_image(write_dicom(tmp_path / "a.dcm", codes(CLEAN), **written)).pixels
    np.testing.assert_allclose(pixels, CLEAN, atol=1e-3)


def test_spacing_is_that_in_the_breast_and_may_have_decimal_commas(tmp_path):
    magnified = {"ImagerPixelSpacing": ["0.09", "0.18"], "EstimatedRadiographicMagnificationFactor": "1.8"}
    file = write_dicom(tmp_path / "a.dcm", codes(CLEAN), **magnified)
    file.write_bytes(file.read_bytes().replace(b"0.09\\0.18", b"0,09\\0,18", 1).replace(b"1.8 ", b"1,8 ", 1))
    assert read_image(file).spacing_mm == pytest.approx((0.1, 0.05))
    calibrated = write_dicom(tmp_path / "b.dcm", codes(CLEAN), PixelSpacing=[0.07, 0.07], **magnified)
    assert read_image(calibrated).spacing_mm == (0.07, 0.07)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ImageType": ["DERIVED", "PRIMARY", "POST_CONTRAST", "SUBTRACTION"]}, "contrast subtraction"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}, "tomosynthesis"),
        ({"SOPClassUID": uid.CTImageStorage}, "CT Image Storage"),
    ],
)
def test_what_is_no_plain_mammogram_is_refused(tmp_path, attributes, cause):
    with pytest.raises(UserError, match=cause):
        read_image(write_dicom(tmp_path / "a.dcm", codes(CLEAN), **attributes))


def export(folder, images, table):
    for number, attributes in enumerate(images):
        write_dicom(folder / f"in/{number}.dcm", codes(mammogram(number)), **attributes)
    write_table(folder / "in/labels.csv", table)
    (folder / "key").write_text("0123456789abcdef")
    return build_here("dicom", folder / "in", folder / "out", key_file=folder / "key")


def test_a_synthetic_view_stored_as_one_tomosynthesis_frame_is_kept_and_marked(tmp_path):
    groups = item(
        FrameAnatomySequence=[item(FrameLaterality="L")],
        PixelMeasuresSequence=[item(PixelSpacing=[0.2, 0.2])],
    )
    synthetic = {
        "SOPClassUID": uid.BreastTomosynthesisImageStorage,
        "NumberOfFrames": 1,
        "ImageType": ["DERIVED", "PRIMARY", "TOMOSYNTHESIS", "GENERATED_2D"],
        "SharedFunctionalGroupsSequence": [groups],
    }
    other = {"ImageLaterality": "L", "SeriesDescription": "L CC Tomosynthesis Reconstruction"}
    table = [{"patient_id": "7", "laterality": "L", "label": "B"}]
    samples = export(tmp_path, [each | {"PatientID": "7"} for each in (synthetic, other)], table).samples
    assert list(samples["special_view"]) == ["synthetic", "tomosynthesis"] and samples["spacing_mm"][0] == 0.2


def test_a_view_that_only_the_table_gives(tmp_path):
    image, row = (
        {"PatientID": "7", "ImageLaterality": "L"},
        {"patient_id": "7", "laterality": "L", "label": "B"},
    )
    assert list(export(tmp_path / "one", [image], [row | {"view": "CC"}]).samples["view"]) == ["CC"]
    with pytest.raises(UserError, match="headers name none"):
        export(tmp_path / "two", [image, image], [row | {"view": "CC"}])


def test_hashed_ids_that_differ_in_punctuation_are_one_patient(tmp_path):
    owners = [("123-456-700", "L"), ("123456700", "R")]
    images = [{"PatientID": name, "ImageLaterality": side} for name, side in owners]
    table = [{"patient_id": name, "laterality": side, "label": "B"} for name, side in owners]
    assert export(tmp_path, images, table).card.counts.patients == 1


def test_true_false_and_the_patient_na(tmp_path):
    rows = [
        row | {"label": label} for row, label in zip(write_rows(tmp_path, 2), ("False", "TRUE"), strict=True)
    ]
    samples = ingest_rows(tmp_path, [rows[0] | {"patient_id": "NA"}, rows[1]]).samples
    assert (list(samples["label"]), samples["patient_id"][0]) == ([0, 1], "NA")


def test_class_folders_may_be_links_and_a_changed_target_is_noticed(tmp_path):
    (tmp_path / "in").mkdir()
    for number, label in enumerate(("benign", "malignant")):
        (tmp_path / f"{label}-files").mkdir()
        (tmp_path / f"{label}-files/a.png").symlink_to(
            write_image(tmp_path / f"{number}.pgm", mammogram(number))
        )
        (tmp_path / "in" / label).symlink_to(tmp_path / f"{label}-files")
    (tmp_path / "in/benign/loop").symlink_to(tmp_path / "in")
    assert (
        build_here("folders", tmp_path / "in", tmp_path / "out", file_is_patient=True).card.counts.images == 2
    )
    write_image(tmp_path / "0.pgm", mammogram(5))
    with pytest.raises(UserError, match="other files"):
        build_here("folders", tmp_path / "in", tmp_path / "out", file_is_patient=True)
