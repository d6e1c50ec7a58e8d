"""Pictures sorted into a benign and a malignant folder, often with augmented copies among them."""

import re
from collections.abc import Callable
from hashlib import sha256

from mammo_ray.datasets.identity import patient_names
from mammo_ray.errors import UserError
from mammo_ray.imaging import raster
from mammo_ray.ingestion.cases import for_each_file
from mammo_ray.ingestion.listing import Listing, Options, files_below
from mammo_ray.ingestion.problems import Problem
from mammo_ray.ingestion.readers import inbreast, mias
from mammo_ray.ingestion.rows import SPLITS
from mammo_ray.ingestion.tables import read_table
from mammo_ray.storage import Location

_CLASS_FOLDER = re.compile(r"(benign|malignant|normal)(?:[ _-]\w+)*", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(rf"(?<![^/])({'|'.join(SPLITS)})(?:[ _-]?(?:set|data|images))?/", re.IGNORECASE)
_COPY_NUMBER = re.compile(r"\s*\(\d+\)$")
# Roboflow exports img7.png, and each augmented copy of it, as img7_png.rf.<hash>.jpg.
_ROBOFLOW = re.compile(r"(?:[_-](?:png|tiff?|pgm|jpe?g|dcm|bmp))*\.rf\.[0-9a-z]+$", re.IGNORECASE)
_DDSM_CASE = re.compile(r"(?:^|_)([A-D]_\d{4})_\d\.(?:LEFT|RIGHT)_", re.IGNORECASE)
_CBIS_PATIENT = re.compile(r"(?:^|_)(P_\d{5})_(?:LEFT|RIGHT)_")
_NO_PATIENT = (
    "the file's name does not tell its patient. Give --patient-pattern, or --table with the columns image "
    "and patient_id (for INbreast, the folder of its DICOMs will do), or --file-is-patient if no two files "
    "share one."
)


def read(folder: Location, options: Options) -> Listing:
    listing, files = Listing(folder), files_below(folder)
    labels = {}
    for file in (file for file in files if file.name.lower().endswith((*raster.SUFFIXES, ".dcm"))):
        path = listing.relative(file)
        classes = [
            found[1].lower() for part in path.split("/")[:-1] if (found := _CLASS_FOLDER.fullmatch(part))
        ]
        if classes:
            # In benign/normal-tissue/, the class is still benign.
            labels[file] = next((name for name in reversed(classes) if name != "normal"), "normal")
        else:
            listing.left_out.append(Problem(path, "it is in no benign, malignant or normal folder."))
    if not labels:
        raise UserError(
            f"{folder} has no images in folders called benign and malignant. Sort them into these."
        )

    known = _patient_table(options.table, files)
    from_pattern = patient_finder(options.patient_pattern) if options.patient_pattern else None
    repeats = _repeats(labels)
    copied = {_original(file.name) for file in labels if _original(file.name) != file.name.rpartition(".")[0]}
    originals = set()
    for file, label in labels.items():
        path, original = listing.relative(file), _original(file.name)
        if file in repeats:
            listing.left_out.append(Problem(path, "it repeats a file of another folder."))
            continue
        origin, patient = _from_name(original)
        # Numbered copies are one picture in whichever of train/ and test/ they lie.
        own_id = (_SPLIT_FOLDER.sub("", path) if original in copied else path).replace(file.name, original)
        patient = (
            known.get(path)
            or known.get(original)
            or (from_pattern(path) if from_pattern else patient)
            or (own_id if options.file_is_patient else None)
        )
        if patient:
            originals.add((patient, original))
            listing.add(
                path, file, patient_id=patient, label=label, **({"collection": origin} if origin else {})
            )
        else:
            listing.problems.append(Problem(path, _NO_PATIENT))
    if len(originals) < len(listing.rows):
        listing.notes.append(
            f"The {len(listing.rows):,} files are copies of {len(originals):,} pictures, probably augmented. "
            "Copies stay with their patient, but test sets hold them too."
        )
    if options.file_is_patient:
        listing.notes.append("On the user's word, each file of unknown patient counts as its own patient.")
    _follow_split_folders(listing)
    return listing


def _follow_split_folders(listing: Listing) -> None:
    found = [_SPLIT_FOLDER.search(row["image"]) for row in listing.rows]
    splits = [SPLITS[folder[1].lower()] for folder in found if folder]
    if "test" not in splits:
        return
    names = patient_names(row["patient_id"] for row in listing.rows)
    patients = [names[row["patient_id"]] for row in listing.rows]
    if len(splits) < len(patients):
        listing.notes.append("Some files lie outside the train and test folders, so these are not followed.")
    elif len(set(zip(patients, splits, strict=True))) > len(set(patients)):
        listing.notes.append("The train and test folders share patients, so they are not followed.")
    else:
        for row, split in zip(listing.rows, splits, strict=True):
            row.cells["split"] = split


def patient_finder(pattern: str) -> Callable[[str], str | None]:
    """Finds a pattern's first group, or its whole match, in a path."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"--patient-pattern {pattern} is not a regular expression ({error}). Correct it."
        ) from error
    return lambda path: found[min(1, expression.groups)] if (found := expression.search(path)) else None


def _original(name: str) -> str:
    """A file's name without its folder, extension and the marks of a copy."""
    name = name.replace("\\", "/").rpartition("/")[2]
    stem = re.sub(r"\.(png|tiff?|pgm|jpe?g|dcm)$", "", name, flags=re.IGNORECASE)
    return _COPY_NUMBER.sub("", _ROBOFLOW.sub("", stem))


def _from_name(name: str) -> tuple[str, str | None]:
    """The collection that a name comes from, and its patient there."""
    if found := _DDSM_CASE.search(name):
        return "ddsm-copies", found[1].upper()
    if found := _CBIS_PATIENT.search(name):
        return "cbis-ddsm-copies", found[1]
    if found := mias.FILM.match(name):
        return "mias-copies", mias.patient_of(int(found[1]))
    if found := inbreast.IMAGE_NAME.match(name):
        return "inbreast-copies", found["patient"]
    return "inbreast-copies" if re.fullmatch(r"[25]\d{7}", name) else "", None


def _patient_table(table: str | None, files: list[Location]) -> dict[str, str]:
    """Patients by path or by original name, from INbreast's own file names and from the user's table."""
    location = Location.of(table) if table else None
    named = [*files, *(location.files() if location and location.is_dir() else [])]
    known = {
        found["id"]: found["patient"] for file in named if (found := inbreast.IMAGE_NAME.match(file.name))
    }
    if location and not location.is_dir():
        for row in read_table(location, ["image", "patient_id"]):
            path = row["image"].replace("\\", "/")
            name = path if "/" in path else _original(path)
            if known.setdefault(name, row["patient_id"]) != row["patient_id"]:
                raise UserError(
                    f"{location}, {row.where}: {path} has two patients. Keep one, or give whole paths."
                )
    return known


def _repeats(labels: dict[Location, str]) -> set[Location]:
    """Files with the name, class and bytes of an earlier one."""
    namesakes: dict[tuple[str, str], list[Location]] = {}
    for file, label in labels.items():
        namesakes.setdefault((file.name, label), []).append(file)
    suspects = [file for group in namesakes.values() if len(group) > 1 for file in group]
    contents = for_each_file(lambda file: sha256(file.read_bytes()).digest(), suspects)
    first: dict[object, Location] = {}
    return {f for f in suspects if first.setdefault((f.name, labels[f], contents[f]), f) != f}
