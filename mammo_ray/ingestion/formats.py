"""The formats that `ingest` takes: each one's reader, its options, and what its labels mean."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import pandas as pd
from pydantic import ValidationError

from mammo_ray.datasets.identity import IdSpace
from mammo_ray.errors import UserError
from mammo_ray.ingestion.listing import Listing, Options
from mammo_ray.ingestion.problems import Problem
from mammo_ray.ingestion.readers import cbis_ddsm, ddsm, folders, hospital, inbreast, mias
from mammo_ray.ingestion.tables import csv_bytes, frame_rows, read_table
from mammo_ray.storage import Location

Reader = Callable[[Location, Options], Listing]


@dataclass(frozen=True)
class Provenance:
    source: str | None = None
    notes: tuple[str, ...] = ()
    label_from: tuple[str, ...] = ()
    id_key: str | None = None
    collections: tuple[str, ...] = ()


_SHARED_OPTIONS = {"source_name", "skip_bad", "phantom"}
_NO_CALLBACK = (
    "Labels are the collection's pathology; benign includes findings that were not recalled or biopsied."
)
_BY_FOLDER = "Labels are those of the class folders."
_NO_BIOPSY = "They are the radiologist's verdict, not biopsy results."
# By the `collection` column, so that a manifest which was written out and edited keeps its provenance.
_COLLECTIONS = {
    "cbis-ddsm": Provenance(
        "cbis-ddsm", (_NO_CALLBACK, "The files give no pixel spacing: 0.05 mm is assumed, of 0.042 to 0.05.")
    ),
    "ddsm": Provenance(
        "ddsm", (_NO_CALLBACK, "Each scanner's grey levels were converted to optical density.")
    ),
    "inbreast": Provenance(
        "inbreast",
        (f"Masses of BI-RADS 1 to 3 are labelled benign, and of 4 to 6 malignant. {_NO_BIOPSY}",),
        ("birads",),
    ),
    "mias": Provenance("mias", ("Labels are the severity that the collection gives each finding.",)),
    "cbis-ddsm-copies": Provenance("cbis-ddsm", (_BY_FOLDER,)),
    "ddsm-copies": Provenance("ddsm", (_BY_FOLDER,)),
    "inbreast-copies": Provenance(
        "inbreast", (_BY_FOLDER, f"INbreast's labels come from BI-RADS. {_NO_BIOPSY}")
    ),
    "mias-copies": Provenance("mias", (_BY_FOLDER,)),
}


def read_manifest(source: Location, options: Options, frame: pd.DataFrame | None = None) -> Listing:
    """With a `frame`, `source` is the folder that its paths count from."""
    columns, wanted = ["image", "patient_id"], "image, patient_id, label"
    rows = read_table(source, columns, wanted=wanted) if frame is None else frame_rows(frame, columns)
    if not any(row.given("label") for row in rows):
        for row in rows:
            row.cells.pop("label", None)
    return Listing(source.parent if frame is None else source, rows)


@dataclass(frozen=True)
class Format:
    read: Reader | None
    """None for cells, which have no manifest rows."""
    own_options: tuple[str, ...] = ()


FORMATS = {
    "manifest": Format(read_manifest),
    "cells": Format(None, ("min_size", "patch_size", "per_line", "patient_pattern")),
    "dicom": Format(hospital.read, ("table", "key_file")),
    "cbis-ddsm": Format(cbis_ddsm.read, ("table", "all_findings")),
    "ddsm": Format(ddsm.read, ("all_findings",)),
    "inbreast": Format(inbreast.read, ("table", "masses_only", "all_findings")),
    "mias": Format(mias.read, ("table", "all_findings")),
    "folders": Format(folders.read, ("table", "patient_pattern", "file_is_patient")),
}


def checked_options(format: str, given: dict[str, Any]) -> Options:
    if format not in FORMATS:
        raise UserError(f"{format!r} is not a format. Choose from {', '.join(FORMATS)}.")
    allowed = _SHARED_OPTIONS.union(
        FORMATS[format].own_options, ["duplicates"] if FORMATS[format].read else []
    )
    if foreign := given.keys() - allowed:
        raise UserError(f"The format {format} does not take {_flags(foreign)}. It takes {_flags(allowed)}.")
    paths = {name: str(given[name]) for name in ("table", "key_file") if given.get(name)}
    try:
        return Options.model_validate(given | paths)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{_flags({str(first['loc'][0])})} {first['input']!r}: {first['msg']}.") from error


def provenance_of(listing: Listing) -> Provenance:
    """Of the collections that the rows name. Only rows of a single collection have a source."""
    names = sorted({row["collection"] for row in listing.rows})
    found = [_COLLECTIONS.get(name, Provenance()) for name in names]
    keys = [name.removeprefix(hospital.COLLECTION) for name in names if name.startswith(hospital.COLLECTION)]
    sources = {provenance.source for provenance in found}
    spaces = [IdSpace(id_key=key) for key in keys], [IdSpace(source=source) for source in sources if source]
    for one, other in (pair for each in spaces for pair in combinations(each, 2)):
        if reason := one.blind_spot(other):
            raise UserError(f"The rows mix two collections that could leak into each other: {reason}")
    return Provenance(
        source=sources.pop() if len(sources) == 1 else None,
        notes=tuple(dict.fromkeys(note for provenance in found for note in provenance.notes)),
        label_from=tuple(name for provenance in found for name in provenance.label_from),
        id_key=next(iter(keys), None),
        collections=tuple(sorted({provenance.source for provenance in found if provenance.source})),
    )


def write_manifest(format: str, source: Location, manifest: Location, **options: Any) -> list[Problem]:
    """Write a reader's rows out for editing. Returns what has no row, which is also listed beside them."""
    settings = checked_options(format, options)
    read = FORMATS[format].read
    if read is None or read is read_manifest:
        raise UserError(f"The format {format} has no manifest to write. Ingest it without --write-manifest.")
    if not manifest.name.lower().endswith(".csv"):
        raise UserError(f"--write-manifest {manifest} must end in .csv. Choose another name.")
    source.require_reachable()
    listing = read(source, settings)
    rows = []
    for row in listing.rows:
        paths = {name: listing.folder / row[name] for name in ("image", "mask") if row.given(name)}
        cells = {name: row.text(name) for name in row.cells}
        rows.append(
            cells | {name: file.uri.removeprefix(f"{manifest.parent}/") for name, file in paths.items()}
        )
    data = csv_bytes(rows)
    if not manifest.create(data) and manifest.read_bytes() != data:
        raise UserError(f"{manifest} exists with other rows, perhaps your edits. Choose another name.")
    missing = listing.problems + listing.left_out
    if missing:
        reasons = [
            {"what": problem.where, "value": problem.value, "reason": problem.rule} for problem in missing
        ]
        left_out_file(manifest).write_bytes(csv_bytes(reasons))
    return missing


def left_out_file(manifest: Location) -> Location:
    return manifest.parent / f"{manifest.name[:-4]}.left-out.csv"


def _flags(names: set[str]) -> str:
    return ", ".join(sorted(f"--{name.removesuffix('_name').replace('_', '-')}" for name in names))
