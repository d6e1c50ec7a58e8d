"""DDSM: a folder for each case, with LJPEG films and OVERLAY files that outline their findings."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import cv2
import numpy as np

from mammo_ray.errors import UserError
from mammo_ray.imaging import ljpeg
from mammo_ray.imaging.lesion import Box
from mammo_ray.imaging.scan import ImageError
from mammo_ray.ingestion.cases import for_each_file
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem
from mammo_ray.ingestion.rows import outline_text
from mammo_ray.storage import Location

# Chain codes 0 to 7 as steps in x and y: up, then clockwise.
_STEPS = np.array([(0, -1), (1, -1), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1)])


@dataclass(frozen=True)
class _Finding:
    """One ABNORMALITY of an overlay."""

    text: str

    def field(self, name: str) -> str:
        found = re.search(rf"\b{name}[ \t]+(\S+)", self.text)
        return found[1] if found else ""

    @property
    def is_mass(self) -> bool:
        return bool(re.search(r"LESION_TYPE\s+MASS\b", self.text))

    @property
    def boundary(self) -> np.ndarray | None:
        found = re.search(r"BOUNDARY\s+(-?\d+)\s+(-?\d+)\s([0-7\s]+)#", self.text)
        if not found:
            return None
        steps = _STEPS[[int(code) for code in found[3] if code.isdigit()]]
        return np.cumsum([(int(found[1]), int(found[2])), *steps], axis=0)


def read(folder: Location, options: Options) -> Listing:
    listing, files = Listing(folder), files_below(folder)
    by_name = {file.uri.upper(): file for file in files}
    films = [file for file in files if file.name.upper().endswith(".LJPEG")]
    if not films:
        raise UserError(f"{folder} has no .LJPEG files. Give the folder that holds DDSM's case folders.")
    for name, overlay in by_name.items():
        if name.endswith(".OVERLAY") and f"{name.removesuffix('OVERLAY')}LJPEG" not in by_name:
            listing.problems.append(Problem(overlay.name, "the overlay's film is missing. Download it."))
    for file, film in for_each_file(ljpeg.describe, films).items():
        overlay_file = by_name.get(f"{file.uri.upper().removesuffix('LJPEG')}OVERLAY")
        if isinstance(film, ImageError):
            listing.problems.append(Problem.of_file(file.name, film, listing.relative(file)))
        elif overlay_file:
            _add_findings(listing, file, film, overlay_file, options.all_findings)
        elif film.has_overlay:
            listing.problems.append(Problem(file.name, "the film's OVERLAY file is missing. Download it."))
        else:
            listing.left_out.append(Problem(file.name, "the film has no finding."))
    _pair_views(listing)
    return listing


def _add_findings(
    listing: Listing, file: Location, film: ljpeg.Film, overlay: Location, everything: bool
) -> None:
    # TOTAL_ABNORMALITIES is sometimes wrong, so the findings are counted as they come.
    texts = re.split(r"\bABNORMALITY\s+\d+", overlay.read_bytes().decode("latin-1"))[1:]
    if not texts:
        listing.problems.append(Problem(overlay.name, "the overlay lists no ABNORMALITY. Download it again."))
    patient, image_id = film.case.rpartition("_")[0], file.name.rpartition(".")[0]
    for number, finding in enumerate(map(_Finding, texts), 1):
        where, boundary = f"{overlay.name} abnormality {number}", finding.boundary
        if not (finding.is_mass or everything):
            listing.left_out.append(Problem(where, "the finding is not a mass."))
        elif finding.field("PATHOLOGY") == "UNPROVEN":
            listing.left_out.append(Problem(where, "its pathology is UNPROVEN, which is no label."))
        elif boundary is None:
            listing.problems.append(
                Problem(where, "its BOUNDARY is missing or cut short. Download it again.")
            )
        else:
            x, y, w, h = Box.around(np.clip(boundary, 0, (film.header.width - 1, film.header.height - 1)))
            listing.add(
                where,
                file,
                image_id=image_id,
                sample_id=f"{image_id}_{number}",
                lesion_id=f"{patient}_{film.header.laterality}_{number}",
                patient_id=patient,
                exam_id=film.case,
                label=finding.field("PATHOLOGY"),
                laterality=film.header.laterality,
                view=film.header.view,
                **{"x": x, "y": y, "w": w, "h": h},
                # Within a pixel of the chain, and short enough for a spreadsheet's cell.
                outline=outline_text(cv2.approxPolyDP(boundary.astype(np.int32), 1, closed=True)),
                finding="mass" if finding.is_mass else "calcification",
                shape=finding.field("SHAPE"),
                margins=finding.field("MARGINS"),
                birads=finding.field("ASSESSMENT"),
                subtlety=finding.field("SUBTLETY"),
                density=film.breast_density,
                collection="ddsm",
            )


def _pair_views(listing: Listing) -> None:
    """Each view numbers its findings in its own order, so numbers do not say which are one lesion.

    Two findings pair if each is the only one in its view, or the only one there with its description.
    """
    breasts = defaultdict(list)
    # So that a pair always takes its number from the same view.
    for row in sorted(listing.rows, key=lambda row: row["view"]):
        breasts[row["exam_id"], row["laterality"]].append(row)
    for rows in breasts.values():
        several = max(Counter(row["view"] for row in rows).values()) > 1
        alike = defaultdict(list)
        for row in rows:
            described = ("finding", "label", "shape", "margins") if several else ("finding",)
            alike[tuple(row[name] for name in described)].append(row)
        for group in alike.values():
            paired = len({row["view"] for row in group}) == len(group) == 2
            for row in group:
                row.cells["lesion_id"] = group[0]["lesion_id"] if paired else row["sample_id"]
