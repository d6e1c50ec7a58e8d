"""A hospital's export: a tree of DICOM files of every kind, and a separate table of labels."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mammo_ray.datasets.identity import (
    ALIAS_MARK,
    bare_key,
    check_value,
    hashed,
    keys_of,
    patient_key,
    read_key,
)
from mammo_ray.errors import UserError
from mammo_ray.imaging import dicom
from mammo_ray.imaging.reader import naming, starts_as_dicom
from mammo_ray.imaging.scan import Header, ImageError
from mammo_ray.ingestion.cases import for_each_file
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem, RowError, counted
from mammo_ray.ingestion.rows import POSITION_COLUMNS, parse_side
from mammo_ray.ingestion.tables import SUFFIXES, Row, read_table
from mammo_ray.storage import Location

COLLECTION = "hashed-with-"
"""With the key's check value after it, so that a written manifest still says which key made its ids."""
_HEADINGS = {
    "sop": ("sopinstanceuid", "sop_instance_uid", "sop_uid"),
    "patient_id": ("patient_id", "patientid", "patient", "mrn"),
    "laterality": ("laterality", "side", "imagelaterality", "image_laterality"),
    "study": (
        *("studyinstanceuid", "study_instance_uid", "study_uid", "accessionnumber", "accession_number"),
        *("accession", "studydate", "study_date", "study_id", "studyid", "study"),
    ),
}
_IDENTIFYING = re.compile(r"name|birth|date|address|phone|mail|accession|uid$|(^|_)(dob|mrn|ssn|nhs|id)(_|$)")
# Columns that the manifest knows and that may pass from the table to it.
_PASSED_ON = {"label", "split", "view", "spacing_mm", "spacing_x_mm", "spacing_y_mm", *POSITION_COLUMNS}
_MODALITIES = {"MG", "RG", "OT", ""}
_RADIOGRAPHS = {"CR", "DX"}


@dataclass(frozen=True)
class _Image:
    file: Location
    header: Header
    sop: str
    patient: str
    study: str
    study_names: frozenset[str]
    """The UID, accession number, id and date: any of them may stand for the study in the table."""
    special: str


@dataclass(frozen=True)
class _Unwanted:
    reason: str


def read(folder: Location, options: Options) -> Listing:
    files = files_below(folder)
    table = _label_table(folder, files, options.table)
    keyed_by = [[sop] for sop in _HEADINGS["sop"]]
    keyed_by += [[patient, side] for patient in _HEADINGS["patient_id"] for side in _HEADINGS["laterality"]]
    headers = [["label", *columns] for columns in keyed_by]
    rows = read_table(table, *headers, wanted="label and SOPInstanceUID, or label, patient_id and laterality")
    key = read_key(options.key_file)
    listing = Listing(folder)

    images = _find_images(listing, [file for file in files if file != table], key)
    labelled = set()
    for row, image in _matched(listing, table, rows, images):
        labelled.add(image.sop)
        listing.rows.append(_manifest_row(listing, table, row, image, key))
    for image in images.values():
        if image.sop not in labelled:
            where = f"image {hashed(key, image.sop)}"
            listing.left_out.append(Problem(where, "the image has no label.", listing.relative(image.file)))
    if special := len({row["image_id"] for row in listing.rows if row["special_view"] != "standard"}):
        listing.notes.append(
            f"Spot, magnified, implant, contrast or synthetic views, marked in special_view: {special:,}. "
            "Work-up views are taken because of a suspicion, so they can give the label away."
        )
    if dropped := [name for name in rows[0].cells if _IDENTIFYING.search(name) and not _is_key(name)]:
        listing.notes.append(f"Columns not kept, as they may identify a patient: {', '.join(dropped)}.")
    return listing


def _label_table(folder: Location, files: list[Location], table: str | None) -> Location:
    found = (
        [Location.of(table)] if table else [file for file in files if file.name.lower().endswith(SUFFIXES)]
    )
    if len(found) != 1:
        raise UserError(
            f"{folder} holds {counted(len(found), 'table')}. Name the table of labels with --table."
        )
    return found[0]


def _find_images(listing: Listing, files: list[Location], key: bytes) -> dict[str, _Image]:
    images: dict[str, _Image] = {}
    for file, found in for_each_file(_inspect, files).items():
        # An export's paths often hold names, so the card gets a hash and only the terminal the path.
        path = listing.relative(file)
        where = f"file {hashed(key, path)}"
        if isinstance(found, ImageError):
            listing.problems.append(Problem.of_file(where, found, path))
        elif isinstance(found, _Unwanted):
            listing.left_out.append(Problem(where, found.reason, path))
        elif images.setdefault(found.sop, found) is not found:
            listing.left_out.append(Problem(where, "it repeats another file's SOPInstanceUID.", path))
    return images


def _inspect(file: Location) -> _Image | _Unwanted:
    with naming(file), file.open() as stream:
        if not starts_as_dicom(stream):
            return _Unwanted("it is not a DICOM file.")
        attributes = dicom.read_attributes(stream)

        def text(keyword: str) -> str:
            return str(attributes.get(keyword) or "").strip()

        modality, part = text("Modality"), text("BodyPartExamined").upper()
        of_breast = modality in _MODALITIES and (modality == "MG" or part in ("BREAST", ""))
        if "DirectoryRecordSequence" in attributes or not (
            of_breast or (modality in _RADIOGRAPHS and part == "BREAST")
        ):
            return _Unwanted("it is not a mammogram.")
        if "Rows" not in attributes and modality != "MG":
            return _Unwanted("it is not a mammogram.")
        if dicom.is_from_a_biopsy(attributes):
            return _Unwanted("it was taken during a biopsy or shows a specimen, which gives the label away.")
        try:
            header = dicom.header_of(attributes)
        except ImageError as error:
            if "Rows" not in attributes:
                raise
            return _Unwanted(error.reason)
        if not text("SOPInstanceUID"):
            raise ImageError("it has no SOPInstanceUID. Export it again.")
        names = map(text, ("StudyInstanceUID", "AccessionNumber", "StudyID", "StudyDate"))
        return _Image(
            file,
            header,
            sop=text("SOPInstanceUID"),
            patient=text("PatientID"),
            study=text("StudyInstanceUID"),
            study_names=frozenset(_study_name(name) for name in names if name),
            special="+".join(dicom.special_views(attributes)) or "standard",
        )


def _is_key(column: str) -> bool:
    return column == "lesion_id" or any(column in names for names in _HEADINGS.values())


def _cell(row: Row, meaning: str) -> str:
    given = row.patient if meaning == "patient_id" else row.given
    return next((given(name) for name in _HEADINGS[meaning] if given(name)), "")


def _study_name(text: str) -> str:
    date = re.fullmatch(r"(\d{4})[-/.](\d\d)[-/.](\d\d)(?:[ T]00:00:00)?", text)
    return patient_key("".join(date.groups()) if date else text)


def _matched(
    listing: Listing, table: Location, rows: list[Row], images: dict[str, _Image]
) -> Iterator[tuple[Row, _Image]]:
    """Each row with each image that it labels. Rows that fit none are added to the listing's problems."""
    by_breast = defaultdict(list)
    for image in images.values():
        for key in keys_of(image.patient):
            by_breast[key, image.header.laterality].append(image)
    table_names_patients = any(_cell(row, "patient_id") for row in rows)
    # Some anonymisers give every file the same PatientID.
    headers_name_patients = len({image.patient for image in images.values()}) > 1
    table_ids: dict[str, set[str]] = {}
    views: dict[str, str] = {}
    for row in rows:
        try:
            # Ids from the table and from the headers may differ, which would make one patient two.
            if table_names_patients and not _cell(row, "patient_id"):
                raise RowError("`patient_id` is empty. Fill it in on every row, or remove the column.")
            matches = _images_of(row, images, by_breast)
            patient = keys_of(_cell(row, "patient_id"))
            if headers_name_patients and any(
                image.patient and not table_ids.setdefault(image.patient, patient) & patient
                for image in matches
            ):
                raise RowError("images with one PatientID are given two patients. Correct `patient_id`.")
            for image in (image for image in matches if not image.header.view and row.given("view")):
                if views.setdefault(image.sop, row["view"].upper()) != row["view"].upper():
                    raise RowError("two views fit one image, whose header names none. Add SOPInstanceUID.")
        except RowError as error:
            listing.problems.append(error.at(f"{table.name} {row.where}"))
            continue
        if not matches:
            listing.left_out.append(Problem(f"{table.name} {row.where}", "the label has no usable image."))
        yield from ((row, image) for image in matches)


def _images_of(row: Row, images: dict[str, _Image], by_breast: dict[tuple, list[_Image]]) -> list[_Image]:
    patient = _cell(row, "patient_id")
    if sop := _cell(row, "sop"):
        matches = [images[sop]] if sop in images else []
        if matches and not (patient or matches[0].patient):
            raise RowError("the image has no PatientID. Give the table a patient_id column.", sop)
        return matches
    side = parse_side(Row(row.where, {"laterality": _cell(row, "laterality")}))
    if not (patient and side):
        raise RowError("the row needs a SOPInstanceUID, or a patient and a side.")
    study, view = _cell(row, "study"), row.given("view").upper()
    of_breast = by_breast.get((patient_key(patient), side)) or by_breast.get((bare_key(patient), side), [])
    of_study = [image for image in of_breast if not study or _study_name(study) in image.study_names]
    if of_breast and not of_study:
        rule = "no study of this breast has that UID, accession number or date. Write dates as YYYY-MM-DD."
        raise RowError(rule, study)
    if len({image.patient for image in of_study}) > 1:
        of_study = [image for image in of_study if image.patient == patient]
    matches = [image for image in of_study if view in ("", image.header.view)]
    if not matches and (unnamed := [image for image in of_study if not image.header.view]):
        if len(unnamed) > 1:
            rule = "the row names a view, and this breast's headers name none. Remove `view`, or add SOPInstanceUID."
            raise RowError(rule, view)
        matches = unnamed
    if len({image.study for image in matches}) > 1:
        rule = "this breast has several studies. Add a column study with the UID, accession number or date."
        raise RowError(rule, patient)
    if len(matches) > 1 and any(row.given(column) for column in POSITION_COLUMNS):
        raise RowError(
            "a lesion's position fits one image, and the row matches several. Add SOPInstanceUID.", patient
        )
    return matches


def _manifest_row(listing: Listing, table: Location, row: Row, image: _Image, key: bytes) -> Row:
    plain = _cell(row, "patient_id") or image.patient
    patient, bare = hashed(key, patient_key(plain)), hashed(key, bare_key(plain))
    named = [hashed(key, each) for each in sorted(keys_of(row.patient("same_patient_as"))) if each]
    cells = {
        name: value
        for name, value in row.cells.items()
        if name in _PASSED_ON or not (_is_key(name) or _IDENTIFYING.search(name))
    }
    if row.given("mask"):
        cells["mask"] = (table.parent / row["mask"].replace("\\", "/")).uri
    # One row for a breast says that its views show one finding.
    lesion = row.given("lesion_id") or ("" if _cell(row, "sop") else f"{image.study} {row['label']}")
    located = any(row.given(column) for column in POSITION_COLUMNS)
    paired = lesion and (row.given("lesion_id") or not located)
    cells |= {
        "image": listing.relative(image.file),
        "image_id": hashed(key, image.sop),
        "patient_id": patient,
        # Hashes hide that two spellings are alike, so the other key of the id is hashed too.
        "same_patient_as": ALIAS_MARK.join(each for each in (bare, *named) if each != patient),
        "exam_id": hashed(key, image.study) if image.study else "",
        "lesion_id": hashed(key, f"{patient} {image.header.laterality} {lesion}") if paired else "",
        "laterality": image.header.laterality or _cell(row, "laterality"),
        "view": image.header.view or row["view"],
        "special_view": image.special,
        "collection": COLLECTION + check_value(key),
    }
    return Row(f"{table.name} {row.where}", cells, row.decimal_comma)
