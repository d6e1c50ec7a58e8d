"""mini-MIAS: 322 films as PGM, and a text file of findings."""

import re

from mammo_ray.errors import UserError
from mammo_ray.imaging import raster
from mammo_ray.imaging.reader import read_header
from mammo_ray.imaging.scan import Header
from mammo_ray.ingestion.cases import for_each_file
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem
from mammo_ray.storage import Location

FILM = re.compile(r"mdb(\d{3})(?!\d)", re.IGNORECASE)

_FINDING = re.compile(r"mdb\d{3}\s+[FGD]\s+[A-Z]{4}\b", re.IGNORECASE)
_MASSES = ("CIRC", "SPIC", "MISC")
_SIDE, _SPACING_MM = 1024, 0.2


def patient_of(film: int) -> str:
    """Films 2n - 1 and 2n are the right and left breast of one woman."""
    return f"mias-{(film + 1) // 2:03d}"


def read(folder: Location, options: Options) -> Listing:
    listing, files = Listing(folder), files_below(folder)
    # Where a download has a film in several formats, the PGM is the original.
    images = sorted(
        (f for f in files if f.name.lower().endswith(raster.SUFFIXES)), key=lambda f: f.name.endswith("pgm")
    )
    films = {int(found[1]): file for file in images if (found := FILM.match(file.name))}
    headers = for_each_file(read_header, films.values())
    info = _info_file(folder, files, options.table)
    for number, line in enumerate(info.read_bytes().decode("latin-1").splitlines(), 1):
        line = line.removeprefix("\xef\xbb\xbf").strip()
        if not FILM.match(line):
            continue
        where = f"{info.name} line {number}"
        if not _FINDING.match(line):
            # Prose around the table names films too, but never with a tissue code.
            if re.match(r"\S+[\s,;]+\w([\s,;]|$)", line):
                listing.problems.append(
                    Problem(where, "a row must be: film tissue class severity x y radius.", line)
                )
            continue
        name, tissue, kind, *rest = line.upper().split()
        film = int(name[3:])
        if kind == "NORM" or not (kind in _MASSES or options.all_findings):
            reason = "the film is normal." if kind == "NORM" else "the finding is not a mass."
            listing.left_out.append(Problem(where, reason, name.lower()))
            continue
        file = films.get(film, folder / f"{name.lower()}.pgm")
        header = headers.get(file)
        if isinstance(header, Header) and (header.width, header.height) != (_SIDE, _SIDE):
            rule = f"the coordinates are for films of {_SIDE} x {_SIDE} pixels. Use the original files."
            listing.problems.append(Problem(where, rule, listing.relative(file)))
            continue
        listing.add(
            where,
            file,
            image_id=name.lower(),
            patient_id=patient_of(film),
            label=rest[0] if rest else "",
            laterality="R" if film % 2 else "L",
            view="MLO",
            **_circle(rest[1:]),
            spacing_mm=_SPACING_MM,
            tissue=tissue,
            finding="mass" if kind in _MASSES else "calcification" if kind == "CALC" else "other",
            abnormality=kind,
            collection="mias",
        )
    return listing


def _info_file(folder: Location, files: list[Location], table: str | None) -> Location:
    found = [Location.of(table)] if table else [file for file in files if file.name.lower() == "info.txt"]
    if not (found and found[0].exists()):
        raise UserError(
            f"{table or folder / 'Info.txt'} is missing. Download it, or give its path with --table."
        )
    return found[0]


def _circle(fields: list[str]) -> dict[str, object]:
    if not fields or fields[0].startswith("*"):
        return dict.fromkeys(("center_x", "center_y", "radius"), "")
    x, y, radius = [*fields, "", ""][:3]
    # y counts from the bottom. Anything that is no number is passed on, to be reported with its line.
    return {"center_x": x, "center_y": _SIDE - int(y) if y.isdigit() else y and f"({y})", "radius": radius}
