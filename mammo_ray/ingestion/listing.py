"""What a collection's reader is given, and what it gives back: manifest rows. All else is shared."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from mammo_ray.errors import UserError
from mammo_ray.ingestion.problems import Problem
from mammo_ray.ingestion.tables import Row
from mammo_ray.settings import Settings
from mammo_ray.storage import Location


class Options(Settings):
    """Of an ingest. `docs/datasets.md` says which formats take which."""

    source_name: str | None = Field(None, min_length=1)
    """Names the namespace of the patient ids. Collections set their own."""
    skip_bad: bool = False
    """Leave out rows and files that have problems, and list them on the card."""
    duplicates: Literal["join", "drop"] | None = None
    """For one picture under two patients: take them as one, or keep only the first picture. By default, stop."""
    phantom: bool = False
    """Mark the data as generated."""
    table: str | None = None
    """The table of labels, patients or findings, where it is not in the download's folder."""
    all_findings: bool = False
    """Also take calcifications and other findings that are not masses."""
    masses_only: bool = False
    """Leave out images that show no mass."""
    key_file: str | None = None
    """The secret with which ids from DICOM headers are hashed."""
    patient_pattern: str | None = None
    """A regular expression whose first group finds the patient, or a cell field's group, in a file's path."""
    file_is_patient: bool = False
    """The user's word that no two files share a patient."""
    min_size: int = Field(12, ge=4, le=2000)
    """Least width and height of a cell, in pixels."""
    patch_size: int | None = Field(None, ge=16, le=1024)
    """Resize cell patches to this side. By default they keep their own."""
    per_line: int = Field(200, ge=1)
    """Most patches for each cell line."""


@dataclass
class Listing:
    folder: Location
    """What the rows' paths count from."""
    rows: list[Row] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """These stop the ingest unless the user asks to skip them."""
    left_out: list[Problem] = field(default_factory=list)
    """What the format itself leaves out, such as normal films."""
    notes: list[str] = field(default_factory=list)

    def add(self, where: str, image: Location, **cells: object) -> None:
        texts = {name: "" if value is None else str(value) for name, value in cells.items()}
        self.rows.append(Row(where, {"image": self.relative(image), **texts}))

    def relative(self, file: Location) -> str:
        return file.uri.removeprefix(f"{self.folder}/")


def files_below(folder: Location) -> list[Location]:
    """Without hidden files and the shadow copies that macOS adds to archives."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the unpacked files.")
    return [
        file
        for file in folder.files()
        if not any(
            part.startswith((".", "__MACOSX")) for part in file.uri.removeprefix(f"{folder}/").split("/")
        )
    ]
