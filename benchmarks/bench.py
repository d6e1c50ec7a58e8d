"""What every benchmark shares: its data, how a command is timed, and how a row is printed."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mammo_ray.ingestion.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location

MAMMO_RAY = ["-m", "mammo_ray"]


@dataclass
class Bench:
    folder: Path
    quick: bool
    repeats: int
    peers: bool
    given_manifest: str | None
    given_cells: str | None

    @cached_property
    def manifest(self) -> str:
        patients = 40 if self.quick else 650
        return (
            self.given_manifest or write_phantom_mammograms(Location.of(self.folder / "files"), patients).uri
        )

    @cached_property
    def data(self) -> dict[str, Path]:
        # Here, because the plain loops import this module and must not pay for it.
        from mammo_ray.ingestion.building import build_here

        cells = self.given_cells or write_phantom_cells(Location.of(self.folder / "fields"))
        build_here("manifest", self.manifest, self.folder / "mammograms")
        build_here("cells", cells, self.folder / "cells")
        return {name: self.folder / name for name in ("mammograms", "cells")}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def run_arguments(self, study: str, out: Path, changes: Mapping) -> list[str]:
        data = [f"--data={name}={place}" for name, place in self.data.items()]
        return ["run", study, f"--out={out}", *data, *set_options(changes)]

    def row(self, work: str, sides: Mapping[str, Callable[[], tuple[float, str]]]) -> None:
        """Each side gives its seconds and a remark. They take turns, and the first is ours."""
        names = list(sides) if self.peers else list(sides)[:1]
        rounds = [{name: sides[name]() for name in names} for _ in range(self.repeats)]
        medians = {}
        for name in names:
            seconds = [each[name][0] for each in rounds]
            medians[name] = statistics.median(seconds)
            spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" if self.repeats > 1 else ""
            ratio = "" if name == names[0] else f"{medians[name] / medians[names[0]]:.2f}"
            print(
                f"| {work} | {name} | {medians[name]:.2f}{spread} | {ratio} | {rounds[-1][name][1]} |",
                flush=True,
            )


def set_options(changes: Mapping) -> list[str]:
    return [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]


def timed(
    *arguments: object, environment: Mapping[str, str] | None = None, status: int = 0
) -> tuple[float, str]:
    """Seconds and output of a whole Python process."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | dict(environment or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode != status:
        sys.exit(f"{' '.join(done.args)} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - began, done.stdout


def seconds_of(*arguments: object, status: int = 0) -> tuple[float, str]:
    return timed(*arguments, status=status)[0], ""
