"""From manifest rows to cases, one for each image file, checked against the files' headers."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from mammo_ray.datasets.identity import keys_of, patient_names
from mammo_ray.datasets.store import NORMAL
from mammo_ray.imaging.lesion import Box, check_mask_size
from mammo_ray.imaging.reader import read_header
from mammo_ray.imaging.scan import Header, ImageError
from mammo_ray.ingestion.problems import Problem, RowError
from mammo_ray.ingestion.rows import Entry, Position, parse_row
from mammo_ray.ingestion.tables import Row
from mammo_ray.storage import Location

T = TypeVar("T")

# A drawn box may pass the edge a little. More suggests corners given as sizes, or a resized image.
_OVERHANG = 1 / 3
# On an image this large, no real lesion lies within the first 100 pixels both ways.
_LEAST_SIDE_FOR_PERCENT = 400


@dataclass(frozen=True)
class Case:
    file: Location
    entries: tuple[Entry, ...]
    header: Header = field(repr=False)

    @property
    def image_id(self) -> str:
        return self.entries[0].image_id

    @property
    def spacing_mm(self) -> tuple[float, float] | None:
        """What the rows say, for a file that does not."""
        return next((entry.spacing_mm for entry in self.entries if entry.spacing_mm), None)

    @property
    def files(self) -> list[Location]:
        return [self.file, *(Location(e.position.mask) for e in self.entries if e.position.mask)]


def for_each_file(read: Callable[[Location], T], files: Iterable[Location]) -> dict[Location, T | ImageError]:
    """Small reads of many files. Object storage is slow to answer, so there they overlap."""

    def attempt(file: Location) -> T | ImageError:
        try:
            return read(file)
        except ImageError as error:
            return error

    distinct = list(dict.fromkeys(files))
    if all(file.is_local for file in distinct):
        return {file: attempt(file) for file in distinct}
    with ThreadPoolExecutor(32) as pool:
        return dict(zip(distinct, pool.map(attempt, distinct), strict=True))


def cases_from_rows(
    rows: Sequence[Row],
    folder: Location,
    to_ingest: bool,
    header_of: Callable[[Location], Header] = read_header,
) -> tuple[list[Case], list[Problem]]:
    """The cases made by the sound rows, and every problem of the others. Paths count from `folder`."""

    def locate(path: str) -> Location:
        return folder / path.replace("\\", "/")

    paths = (row.given(column) for row in rows for column in ("image", "mask"))
    headers = for_each_file(header_of, (locate(path) for path in paths if path))
    problems: list[Problem] = []
    by_file: dict[Location, list[Entry]] = defaultdict(list)
    for order, row in enumerate(rows):
        entry = parse_row(row, order, to_ingest)
        faults = [] if isinstance(entry, Entry) else entry
        found = {path: headers[locate(path)] for path in (row.given("image"), row.given("mask")) if path}
        faults += [
            Problem.of_file(row.where, header, path)
            for path, header in found.items()
            if isinstance(header, ImageError)
        ]
        if isinstance(entry, Entry) and not faults:
            sizes = [header for header in found.values() if isinstance(header, Header)]
            file, mask = locate(entry.image), entry.position.mask
            position = replace(entry.position, mask=mask and locate(mask).uri)
            entry = replace(entry, position=position, laterality=entry.laterality or sizes[0].laterality)
            try:
                check_position(entry.position, *sizes)
                _check_against_siblings(entry, by_file.get(file, []))
                by_file[file].append(entry)
            except RowError as error:
                faults.append(error.at(row.where))
        problems += faults
    sound = {file: header for file, header in headers.items() if isinstance(header, Header)}
    cases, clashes = _without_id_clashes(_named(by_file, sound, folder))
    return cases, problems + clashes


def positions_in_percent(cases: Sequence[Case]) -> list[Problem]:
    """A table's positions are all in one unit, so a single one beyond 100 clears the rest."""
    located = [(entry, case.header) for case in cases for entry in case.entries if entry.position]
    for entry, _ in located:
        position = entry.position
        points = position.box.corners if position.box else position.centre or position.outline
        if not len(points) or np.max(points) > 100.5:
            return []
    if not any(min(header.width, header.height) >= _LEAST_SIDE_FOR_PERCENT for _, header in located):
        return []
    rule = "every position lies within 100 pixels of the top left corner, so it looks like percent. Give it in pixels."
    return [Problem(entry.where, rule) for entry, _ in located]


def check_position(position: Position, image: Header, mask: Header | None = None) -> None:
    if mask:
        try:
            check_mask_size(mask.width, mask.height, image.width, image.height)
        except ImageError as error:
            raise RowError(error.reason) from error
    size = np.array([image.width, image.height])
    if position.box:
        corner, sides = np.array(position.box[:2]), np.array(position.box[2:])
        inside = (np.maximum(-corner, corner + sides - size) <= np.maximum(2, _OVERHANG * sides)).all()
        given = "x, y, w, h = " + ", ".join(f"{value:g}" for value in position.box)
    elif position.centre or position.outline:
        centre = np.array(position.centre or Box.around(np.array(position.outline)).centre)
        inside = ((centre >= 0) & (centre <= size)).all() and (position.radius or 0) <= size.max()
        given = f"centre {centre[0]:g}, {centre[1]:g}"
    else:
        return
    if not inside:
        rule = "the lesion lies outside the image. Give it in the file's own pixels, from the top left."
        raise RowError(rule, f"{given} on {image.width} x {image.height} pixels")


def _check_against_siblings(entry: Entry, earlier: list[Entry]) -> None:
    for other in earlier:
        also = f"{entry.image}, also in {other.where}"
        if (
            entry.patient_id
            and other.patient_id
            and not keys_of(entry.patient_id) & keys_of(other.patient_id)
        ):
            raise RowError("one image is listed under two patients. Correct the id or the path.", also)
        if (entry.label == NORMAL) != (other.label == NORMAL):
            raise RowError("one image is both normal and not. Remove the wrong row.", also)
        if entry.spacing_mm and other.spacing_mm and entry.spacing_mm != other.spacing_mm:
            raise RowError("one image is given two pixel spacings. Make them agree.", also)
        if (entry.position, entry.sample_id, entry.lesion_id) == (
            other.position,
            other.sample_id,
            other.lesion_id,
        ):
            raise RowError("the row repeats an image and its lesion. Remove one of the two rows.", also)


def _named(
    by_file: dict[Location, list[Entry]], headers: dict[Location, Header], folder: Location
) -> list[Case]:
    """Fill in missing ids, in a way that does not depend on where the files are kept."""
    outside = [
        f"/{file.parent.path.lstrip('/')}" for file in by_file if not file.uri.startswith(f"{folder}/")
    ]
    common = os.path.commonpath(outside or ["/"])
    patients = patient_names({entry.patient_id or "" for entries in by_file.values() for entry in entries})
    owners = defaultdict(set)
    for entry in (entry for entries in by_file.values() for entry in entries if entry.lesion_id):
        owners[entry.lesion_id].add(patients[entry.patient_id or ""])
    # Many tables number each patient's lesions from 1, and some each breast's.
    by_patient = any(len(each) > 1 for each in owners.values())
    sides = defaultdict(set)
    for entry in (entry for entries in by_file.values() for entry in entries if entry.laterality):
        sides[patients[entry.patient_id or ""], entry.lesion_id].add(entry.laterality)

    def lesion_id(entry: Entry) -> str:
        patient = patients[entry.patient_id or ""]
        side = entry.laterality if len(sides[patient, entry.lesion_id]) > 1 else None
        return "/".join(part for part in (patient if by_patient else None, side, entry.lesion_id) if part)

    cases = []
    for file, entries in by_file.items():
        root = folder.path if file.uri.startswith(f"{folder}/") else common
        path = file.path.lstrip("/").removeprefix(f"{root.strip('/')}/")
        image_id = next((entry.image_id for entry in entries if entry.image_id), path)
        named = []
        for number, entry in enumerate(entries, 1):
            sample_id = entry.sample_id or (image_id if len(entries) == 1 else f"{image_id}#{number}")
            lesion = lesion_id(entry) if entry.lesion_id else sample_id
            named.append(replace(entry, image_id=image_id, sample_id=sample_id, lesion_id=lesion))
        cases.append(Case(file, tuple(named), headers[file]))
    return cases


def _without_id_clashes(cases: list[Case]) -> tuple[list[Case], list[Problem]]:
    samples = Counter(entry.sample_id for case in cases for entry in case.entries)
    images = Counter(case.image_id for case in cases)
    sound, problems = [], []
    for case in cases:
        entries = []
        for entry in case.entries:
            if images[case.image_id] > 1:
                rule = "`image_id` names more than one file. Give each its own."
                problems.append(Problem(entry.where, rule, case.image_id))
            elif samples[entry.sample_id] > 1:
                rule = "`sample_id` is used by more than one row. Give each its own."
                problems.append(Problem(entry.where, rule, entry.sample_id))
            else:
                entries.append(entry)
        if entries:
            sound.append(replace(case, entries=tuple(entries)))
    return sound, problems
