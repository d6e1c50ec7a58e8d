"""A folder of microscope fields for each cell line: which fields share a well, and which patches are kept."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

from mammo_ray.datasets.store import row_from_picture
from mammo_ray.errors import UserError
from mammo_ray.imaging import raster
from mammo_ray.imaging.cells import crop_cell, find_cells
from mammo_ray.imaging.reader import decode_file
from mammo_ray.imaging.scan import WHITE, ImageError
from mammo_ray.ingestion.extraction import measure
from mammo_ray.ingestion.listing import Options, files_below
from mammo_ray.ingestion.problems import Problem
from mammo_ray.ingestion.readers.folders import patient_finder
from mammo_ray.ingestion.shards import Mapper, Pictures, job_key, stamps_of
from mammo_ray.naming import digest
from mammo_ray.storage import Location

T = TypeVar("T")

_FIELDS_IN_A_TASK = 4
_WELL = re.compile(r"(?:^|[_\s/-])([A-P])0?([1-9]|1\d|2[0-4])(?=[_\s/.-])")


@dataclass(frozen=True)
class Field:
    file: Location
    stamp: str
    image_id: str
    line: str
    group: str
    patch_size: int | None
    squares: tuple[tuple[int, int, int], ...] = ()

    @property
    def key(self) -> str:
        return job_key(self.file, self.stamp, self.image_id, self.patch_size, self.squares)

    @property
    def blamed(self) -> list[str]:
        return [self.image_id]

    @property
    def stored_bytes(self) -> float:
        return 2 * sum((self.patch_size or side) ** 2 for _, _, side in self.squares)

    @property
    def sample_ids(self) -> list[str]:
        return [f"{self.image_id}#{x}-{y}-{side}" for x, y, side in self.squares]

    def produce(self) -> tuple[Pictures, dict[str, Any]]:
        scan = decode_file(self.file)
        patches = [
            row_from_picture(key, crop_cell(scan.levels, square, self.patch_size))
            for key, square in zip(self.sample_ids, self.squares, strict=True)
        ]
        return {"cell": patches}, measure(scan, float(scan.levels.mean() / WHITE), None)

    def samples(self, lines: list[str], measured: dict[str, Any]) -> list[dict[str, Any]]:
        shared = {
            "patient_id": self.group,
            "label": lines.index(self.line),
            "has_lesion": False,
            "split": None,
            "aliases": None,
            "laterality": None,
        }
        return [
            {"sample_id": key, "image_id": self.image_id, "lesion_id": key, **shared, **measured}
            for key in self.sample_ids
        ]


def list_fields(folder: Location, options: Options) -> list[Field]:
    files = [file for file in files_below(folder) if file.name.lower().endswith(raster.SUFFIXES)]
    paths = {file: file.uri.removeprefix(f"{folder}/") for file in files}
    lines = {path.partition("/")[0] for path in paths.values() if "/" in path}
    if len(lines) < 2 or any("/" not in path for path in paths.values()):
        raise UserError(
            f"{folder} must hold a folder of images for each of at least two cell lines, and no images "
            f"beside them. It has {len(lines)} such folders and {len(files)} images."
        )
    find_group = patient_finder(options.patient_pattern) if options.patient_pattern else _well
    stamps, fields = stamps_of(files), []
    for file, path in paths.items():
        line, _, rest = path.partition("/")
        group = find_group(rest.removeprefix(line) if find_group is _well else path)
        if options.patient_pattern and not group:
            raise UserError(
                f"--patient-pattern {options.patient_pattern} finds nothing in {path}. Correct it."
            )
        fields.append(Field(file, stamps[file], path, line, f"{line}/{group or rest}", options.patch_size))
    return fields


def segment_fields(fields: list[Field], min_size: int, mapper: Mapper) -> tuple[list[Field], list[Problem]]:
    batches = [
        fields[start : start + _FIELDS_IN_A_TASK] for start in range(0, len(fields), _FIELDS_IN_A_TASK)
    ]
    results = list(mapper(partial(_segment, min_size), batches, "Finding cells"))
    found = sorted((field for batch, _ in results for field in batch), key=lambda field: field.image_id)
    return found, [problem for _, problems in results for problem in problems]


def choose_patches(fields: list[Field], lines: list[str], options: Options) -> list[Field]:
    """As many patches for each line, drawn in turn from its wells and, within a well, from its fields."""
    queues = {}
    for line in lines:
        wells = defaultdict(list)
        for field in (field for field in fields if field.line == line):
            shuffled = sorted(field.squares, key=digest)
            wells[field.group].append([(field.image_id, square) for square in shuffled])
        queues[line] = _in_turn([_in_turn(well) for well in wells.values()])
        if not queues[line]:
            raise UserError(
                f"No cell of {line} is at least {options.min_size} pixels wide and high. Lower --min-size."
            )
    count = min(options.per_line, *map(len, queues.values()))
    chosen = defaultdict(list)
    for image_id, square in chain.from_iterable(islice(queue, count) for queue in queues.values()):
        chosen[image_id].append(square)
    return [replace(f, squares=tuple(sorted(chosen[f.image_id]))) for f in fields if f.image_id in chosen]


def _segment(min_size: int, fields: Sequence[Field]) -> tuple[list[Field], list[Problem]]:
    found, problems = [], []
    for field in fields:
        try:
            found.append(replace(field, squares=tuple(find_cells(decode_file(field.file).levels, min_size))))
        except ImageError as error:
            problems.append(Problem.of_file(field.image_id, error))
    return found, problems


def _well(path: str) -> str | None:
    found = _WELL.search(path)
    return found[1] + found[2] if found else None


def _in_turn(queues: list[list[T]]) -> list[T]:
    return [item for turn in zip_longest(*queues) for item in turn if item is not None]
