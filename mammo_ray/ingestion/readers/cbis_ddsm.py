"""CBIS-DDSM: the official case tables, beside a DICOM download from TCIA or the JPEG edition."""

import re
from collections import defaultdict

from mammo_ray.errors import UserError
from mammo_ray.imaging.lesion import is_mask
from mammo_ray.imaging.reader import decode_file, read_header
from mammo_ray.imaging.scan import ImageError
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem, RowError
from mammo_ray.ingestion.tables import Row, read_table
from mammo_ray.storage import Location

_TABLE_NAME = re.compile(r"(mass|calc)[_ -].*?(train|test).*\.(csv|xlsx?)", re.IGNORECASE)
_COLUMNS = [
    "patient_id",
    "left_or_right_breast",
    "image_view",
    "abnormality_id",
    "pathology",
    "image_file_path",
]
# The files carry no spacing. The scanners ran at 0.042 to 0.05 mm.
_SPACING_MM = 0.05


def read(folder: Location, options: Options) -> Listing:
    listing, files = Listing(folder), files_below(folder)
    by_folder = defaultdict(list)
    for file in (file for file in files if file.name.lower().endswith((".dcm", ".jpg", ".jpeg", ".png"))):
        for part in file.uri.split("/")[:-1]:
            by_folder[part].append(file)

    tables = Location.of(options.table) if options.table else folder
    rows = read_case_tables(tables, tables.files() if options.table else files, options.all_findings)
    tested = {row["patient_id"] for row in rows if row["split"] == "test"}
    for row in rows:
        if row["split"] == "train" and row["patient_id"] in tested:
            listing.left_out.append(
                Problem(row.where, "it is a training row of a patient in the official test set.")
            )
            continue
        try:
            image = _mammogram(_files_of(row, ["image_file_path"], by_folder), row)
            mask = _mask(_files_of(row, ["roi_mask_file_path", "cropped_image_file_path"], by_folder), row)
        except RowError as error:
            listing.problems.append(error.at(row.where))
            continue
        except ImageError as error:
            listing.problems.append(Problem.of_file(row.where, error))
            continue
        kind, patient, side = row["abnormality_type"], row["patient_id"], row["left_or_right_breast"]
        image_id = row["image_file_path"].partition("/")[0]
        listing.add(
            row.where,
            image,
            image_id=image_id,
            sample_id=f"{image_id}_{row['abnormality_id']}",
            lesion_id=f"{patient}_{side}_{kind}_{row['abnormality_id']}",
            patient_id=patient,
            label=row["pathology"],
            laterality=side,
            view=row["image_view"],
            split=row["split"],
            mask=listing.relative(mask),
            spacing_mm=_SPACING_MM,
            finding=kind,
            shape=row.given("mass_shape"),
            margins=row.given("mass_margins"),
            birads=row["assessment"],
            subtlety=row["subtlety"],
            density=row["breast_density"],
            collection="cbis-ddsm",
        )
    return listing


def read_case_tables(where: Location, files: list[Location], calcifications: bool) -> list[Row]:
    """The rows of the official tables among `files`, each with its `split`."""
    tables: dict[tuple[str, str], Location] = {}
    for file in files:
        if (name := _TABLE_NAME.fullmatch(file.name)) and (calcifications or name[1].lower() == "mass"):
            tables.setdefault((name[1].lower(), name[2].lower()), file)
    if not tables:
        raise UserError(
            f"{where} has no mass_case_description_train_set.csv or mass_case_description_test_set.csv. "
            "TCIA offers them beside the images: put them in that folder, or give their folder with --table."
        )
    return [
        Row(f"{file.name} {row.where}", row.cells | {"split": split})
        for (_, split), file in sorted(tables.items(), reverse=True)
        for row in read_table(file, _COLUMNS)
    ]


def _files_of(row: Row, columns: list[str], by_folder: dict[str, list[Location]]) -> list[Location]:
    """The tables' paths, `<case>/<study>/<series>/<file>`, match no download; their case or series does."""
    paths = [row[column].replace("\\", "/").split("/") for column in columns]
    for where in (0, 2):
        found = {file for path in paths if len(path) > where for file in by_folder.get(path[where], [])}
        if found:
            return sorted(found)
    raise RowError("the download has no folder for this case or series. Download it.", paths[0][0])


def _mammogram(files: list[Location], row: Row) -> Location:
    originals = [file for file in files if file.name.lower().endswith(".dcm")] or files
    if len(originals) > 1:
        rule = "the case's folder holds several images. Keep one download of it."
        raise RowError(rule, row["image_file_path"].partition("/")[0])
    return originals[0]


def _mask(files: list[Location], row: Row) -> Location:
    """Crop and mask swap names and folders. Only the mask has just two values."""
    *smaller, largest = sorted(files, key=lambda file: read_header(file).width)
    # The largest need not be decoded here: extraction refuses it if it is no mask either.
    return next((file for file in smaller if is_mask(decode_file(file).levels)), largest)
