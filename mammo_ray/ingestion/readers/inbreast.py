"""INbreast: DICOM files named by patient, a table of BI-RADS verdicts, and outlines as property lists."""

import plistlib
import re
from xml.parsers.expat import ExpatError

import numpy as np

from mammo_ray.errors import UserError
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem, RowError
from mammo_ray.ingestion.rows import outline_text
from mammo_ray.ingestion.tables import SUFFIXES, Row, read_table
from mammo_ray.storage import Location

IMAGE_NAME = re.compile(
    r"(?P<id>\d+)_(?P<patient>[0-9a-f]+)_MG_(?P<side>[LR])_(?P<view>[A-Z]+)_ANON", re.IGNORECASE
)

_LABELS = {
    **dict.fromkeys(("1", "2", "3"), "benign"),
    **dict.fromkeys(("4", "4a", "4b", "4c", "5", "6"), "malignant"),
}
_SPACING_MM = 0.07


def read(folder: Location, options: Options) -> Listing:
    listing, files = Listing(folder), files_below(folder)
    images = {
        found["id"]: (file, found)
        for file in files
        if file.name.lower().endswith(".dcm") and (found := IMAGE_NAME.match(file.name))
    }
    annotations = {file.name[:-4]: file for file in files if file.name.lower().endswith(".xml")}
    table = _table(folder, files, options.table)
    # The workbook ends in a row of totals, which names no file.
    rows = [row for row in read_table(table, ["file_name", "bi_rads"]) if row["file_name"] or row["bi_rads"]]
    for row in rows:
        where, image_id, birads = f"{table.name} {row.where}", row["file_name"], row["bi_rads"].lower()
        try:
            if image_id not in images:
                raise RowError("no DICOM file has this id. Download all of AllDICOMs.", image_id)
            if birads not in _LABELS:
                raise RowError("Bi-Rads must be 1, 2, 3, 4a, 4b, 4c, 5 or 6.", birads)
            masses = _masses(annotations[image_id]) if image_id in annotations else []
        except RowError as error:
            listing.problems.append(error.at(where))
            continue
        has_mass = bool(masses or row.given("mass"))
        if options.masses_only and not has_mass:
            listing.left_out.append(Problem(where, "the image shows no mass.", image_id))
            continue
        file, name = images[image_id]
        # Without a mass, a verdict above 1 is about something else, such as calcifications.
        other_finding = not has_mass and birads != "1"
        if other_finding and not options.all_findings:
            listing.left_out.append(Problem(where, "the finding is not a mass.", image_id))
            continue
        for outline in masses or [""]:
            listing.add(
                where,
                file,
                image_id=image_id,
                patient_id=name["patient"],
                label=_LABELS[birads] if has_mass or other_finding else "normal",
                laterality=name["side"],
                # The file names say ML for what the table, rightly, calls MLO.
                view=row.given("view") or name["view"].upper().replace("ML", "MLO"),
                outline=outline,
                spacing_mm=_SPACING_MM,
                birads=birads,
                density=row["acr"],
                finding="mass" if has_mass else _other_finding(row) if other_finding else "",
                exam_id=f"{name['patient']}_{row['acquisition_date']}"
                if row.given("acquisition_date")
                else "",
                collection="inbreast",
            )
    for image_id in sorted(images.keys() - {row["file_name"] for row in rows}):
        listing.left_out.append(Problem(f"image {image_id}", "the table has no row for it."))
    _pair_views(listing)
    return listing


def _other_finding(row: Row) -> str:
    """Only the workbook says what it is."""
    return "calcification" if row.given("micros") else "other"


def _table(folder: Location, files: list[Location], table: str | None) -> Location:
    names = [f"inbreast{suffix}" for suffix in reversed(SUFFIXES)]
    found = (
        [Location.of(table)]
        if table
        else [file for name in names for file in files if file.name.lower() == name]
    )
    if not found:
        raise UserError(
            f"{folder} has no INbreast.xls or INbreast.csv. Add one, or give its path with --table."
        )
    return found[0]


def _masses(annotation: Location) -> list[str]:
    try:
        regions = plistlib.loads(annotation.read_bytes())["Images"][0]["ROIs"]
        return [
            outline_text(
                np.array([point.strip("() ").split(",") for point in region["Point_px"]], float).round(2)
            )
            for region in regions
            if region.get("Name", "").strip().lower() == "mass"
        ]
    except (ValueError, LookupError, TypeError, ExpatError) as error:
        raise RowError("the image's XML file cannot be read. Download it again.", annotation.name) from error


def _pair_views(listing: Listing) -> None:
    """INbreast does not say which outlines show one mass, so views pair only where each has one."""
    breasts: dict[str, list[dict[str, str]]] = {}
    for row in (row for row in listing.rows if row["outline"]):
        breasts.setdefault(f"{row['patient_id']}_{row['laterality']}", []).append(row.cells)
    for breast, masses in breasts.items():
        if len({mass["view"] for mass in masses}) == len(masses):
            for mass in masses:
                mass["lesion_id"] = breast
