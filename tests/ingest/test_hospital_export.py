import pytest
from pydicom import uid
from sample_files import (
    BOX,
    assert_lesions_centred,
    codes,
    ingest_rows,
    item,
    mammogram,
    stored_bytes,
    write_dicom,
    write_rows,
    write_table,
)

from mammo_ray.datasets.identity import IdSpace
from mammo_ray.errors import UserError
from mammo_ray.inference.provenance import Seen, blind_spot, overlap
from mammo_ray.ingestion.audits import join_samples
from mammo_ray.ingestion.building import build, build_here, map_here
from mammo_ray.ingestion.formats import write_manifest
from mammo_ray.storage import Location

SPOT = item(CodeValue="399368009", ViewModifierCodeSequence=[item(CodeValue="399055006")])
IMAGES = [
    ("MRN4711", 1, {"ImageLaterality": "L", "Laterality": "R", "ViewPosition": "CC"}),
    ("MRN4711", 1, {"Laterality": "L", "ViewCodeSequence": [SPOT]}),
    ("MRN4711", 1, {"ImageLaterality": "R", "ViewPosition": "CC"}),
    ("MRN0815", 2, {"ImageLaterality": "R", "ImageType": ["DERIVED", "PRIMARY", "", "GENERATED_2D"]}),
    (
        "MRN0815",
        3,
        {
            "ImageLaterality": "R",
            "BreastImplantPresent": "YES",
            "EstimatedRadiographicMagnificationFactor": 1.8,
        },
    ),
]


@pytest.fixture(autouse=True)
def private_key_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def export(tmp_path):
    folder = tmp_path / "export/ROE_JANE"
    for number, (patient, study, attributes) in enumerate(IMAGES):
        write_dicom(
            folder / f"IM{number}",
            codes(mammogram(number)),
            SOPInstanceUID=f"1.2.826.{number}",
            StudyInstanceUID=f"1.2.999.{study}",
            PatientID=patient,
            PatientName="ROE^JANE",
            PatientBirthDate="19570312",
            StudyDate=f"2021060{study}",
            AccessionNumber=f"ACC99{study}",
            Manufacturer="Acme",
            **attributes,
        )
    breast = {"PatientID": "MRN4711", "ImageLaterality": "L"}
    write_dicom(folder / "US1", codes(mammogram(7)), Modality="US", **breast)
    write_dicom(folder / "RAW", codes(mammogram(8)), PresentationIntentType="FOR PROCESSING", **breast)
    write_dicom(folder / "SR1", None, Modality="SR", SOPClassUID=uid.BasicTextSRStorage, **breast)
    write_dicom(folder.parent / "DICOMDIR", None, Modality="", SOPClassUID=uid.MediaStorageDirectoryStorage)
    (folder / "report.txt").write_text("No finding.")
    return folder.parent


def ingest_export(export, rows, name="dataset", **options):
    table = write_table(export.parent / f"{name}.csv", rows)
    return build_here("dicom", export, export.parent / name, table=table, **options)


def test_labels_by_image(export):
    rows = [{"SOPInstanceUID": f"1.2.826.{n}", "Label": "BM"[n < 2], **BOX} for n in (0, 1, 3, 4, 77)]
    dataset = ingest_export(export, rows)
    samples = dataset.samples
    assert (list(samples["laterality"]), list(samples["view"])) == (list("LLRR"), ["CC", "MLO", None, None])
    assert list(samples["special_view"]) == ["standard", "spot", "synthetic", "implant+magnified"]
    assert list(samples["patient_id"].factorize()[0]) == [0, 0, 1, 1] and set(samples["vendor"]) == {"Acme"}
    assert any("give the label away" in note for note in dataset.card.notes)
    reasons = [exclusion.reason for exclusion in dataset.card.excluded]
    for reason, count in {
        "has no label": 1,
        "no usable image": 1,
        "not a mammogram": 3,
        "PROCESSING": 1,
    }.items():
        assert sum(reason in text for text in reasons) == count
    assert_lesions_centred(dataset)


def test_labels_by_patient_and_side_need_the_study_where_there_are_several(export):
    rows = [
        {"Patient ID": "MRN4711", "Side": "left", "label": "M"},
        {"Patient ID": "MRN0815", "Side": "R", "label": "B"},
    ]
    with pytest.raises(UserError, match=r"(?s)several studies.*row 3"):
        ingest_export(export, rows)
    with pytest.raises(UserError, match="YYYY-MM-DD"):
        ingest_export(export, [rows[1] | {"study": "03/06/2021"}])
    for name, study in {"uid": "1.2.999.3", "accession": "ACC993", "date": "2021-06-03"}.items():
        samples = ingest_export(export, [rows[0], rows[1] | {"study": study}], name).samples
        assert list(samples["label"]) == [1, 1, 0] and samples["special_view"][2] == "implant+magnified"
        assert samples["lesion_id"][0] == samples["lesion_id"][1]


@pytest.mark.parametrize(("second", "rule"), [("b", "given two patients"), ("", "on every row")])
def test_the_table_cannot_make_one_patient_two(export, second, rule):
    rows = [
        {"SOPInstanceUID": f"1.2.826.{n}", "label": "M", "patient_id": p} for n, p in enumerate(["a", second])
    ]
    with pytest.raises(UserError, match=rule):
        ingest_export(export, rows)


def test_one_box_cannot_serve_two_views(export):
    with pytest.raises(UserError, match="matches several"):
        ingest_export(export, [{"patient_id": "MRN4711", "laterality": "L", "label": "M", **BOX}])


def test_the_dataset_identifies_nobody_and_only_the_terminal_shows_paths(export):
    row = {
        "patient_id": "MRN4711",
        "side": "L",
        "label": "M",
        "name": "Jane Roe",
        "DOB": "19570312",
        "age": 64,
    }
    told = []
    table = write_table(export / "labels.csv", [row | {"accession": "ACC991"}])
    dataset = build("dicom", table.parent, export.parent / "dataset", map_here, told.append)
    assert dataset.card.kept_columns == ["age", "special_view"] and "ROE_JANE/IM2" in told[0]
    stored = stored_bytes(dataset)
    for secret in (
        b"ROE_JANE",
        b"ROE^",
        b"Jane Roe",
        b"MRN",
        b"19570312",
        b"202106",
        b"ACC99",
        b"1.2.826",
        b"1.2.999",
    ):
        assert secret not in stored


def test_a_patient_is_recognised_in_a_later_export_only_with_the_same_key(export, tmp_path):
    first, second = ([{"SOPInstanceUID": f"1.2.826.{n}", "label": "M"}] for n in (0, 1))
    early, late = ingest_export(export, first, "early"), ingest_export(export, second, "late")
    assert join_samples({"early": early, "late": late})[0]["patient"].nunique() == 1
    assert (tmp_path / "config/mammo-ray/patient-ids.key").stat().st_mode & 0o077 == 0

    (tmp_path / "key").write_text("another secret of some length")
    other = ingest_export(export, second, "other", key_file=tmp_path / "key")
    with pytest.raises(UserError, match="different keys"):
        join_samples({"early": early, "other": other})

    manifest = Location.of(tmp_path / "written.csv")
    write_manifest(
        "dicom", Location.of(export), manifest, table=tmp_path / "other.csv", key_file=tmp_path / "key"
    )
    with pytest.raises(UserError, match="different keys"):
        join_samples({"early": early, "edited": build_here("manifest", manifest, tmp_path / "edited")})


def test_a_plain_id_is_recognised_beside_its_hash(export, tmp_path):
    rows = [{"SOPInstanceUID": "1.2.826.0", "label": "M"}]
    hashed = ingest_export(export, rows)
    returning, new = write_rows(tmp_path, 2, first=20)
    later = ingest_rows(tmp_path, [returning | {"patient_id": "mrn 4711"}, new], "later")
    with pytest.raises(UserError, match="such as mrn 4711"):
        join_samples({"hashed": hashed, "later": later})
    assert len(join_samples({"hashed": hashed, "new": ingest_rows(tmp_path, [new], "new")})[0]) == 2

    seen = [Seen.of(hashed.samples, hashed.card.ids)]
    assert list(overlap(seen, later.samples, later.card.ids)) == [True, False]
    assert blind_spot(seen, later.card.ids) is None
    (tmp_path / "config/mammo-ray/patient-ids.key").unlink()
    assert "only one has hashed" in blind_spot(seen, later.card.ids)
    assert "different keys" in blind_spot(seen, ingest_export(export, rows, "new key").card.ids)
    assert blind_spot(seen, IdSpace(source="another hospital")) is None


@pytest.mark.parametrize(
    "marks",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "POSTMARKER"]},
        {"ViewCodeSequence": [item(CodeValue="127457009")]},
    ],
)
def test_pictures_from_a_biopsy_are_left_out(export, marks):
    same_breast = {"PatientID": "MRN4711", "ImageLaterality": "L", "StudyInstanceUID": "1.2.999.1"}
    write_dicom(export / "BIOPSY", codes(mammogram(9)), **same_breast, **marks)
    dataset = ingest_export(export, [{"patient_id": "MRN4711", "side": "L", "label": "M"}])
    assert len(dataset.samples) == 2
    assert sum("biopsy" in exclusion.reason for exclusion in dataset.card.excluded) == 1
