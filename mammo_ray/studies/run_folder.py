"""A run folder's launches, and how their outputs reach its top level.

There is no lock for a dead launch to leave behind. Each launch writes its outputs under its own number and
closes them; the top level is then made to show the newest closed launch. A launch that was paused and wakes
may copy a stale file, but it looks again afterwards and puts the newer one back.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from mammo_ray.errors import UserError
from mammo_ray.storage import Location, Record, record_bytes

RUN_RECORD = "run.json"


class Outputs(Record):
    """Closes a launch."""

    files: dict[str, str]
    """For each output, where in the run folder its content lies."""


def require_run_folder(run: Location) -> None:
    run.require_reachable()
    names = {child.name for child in run.children()} - {".DS_Store"}
    if (names and "launches" not in names) or (run.exists() and not run.is_dir()):
        raise UserError(f"{run} holds other files and is not a run. Give --out a new or empty folder.")


@dataclass(frozen=True)
class Launch:
    run: Location
    folder: Location

    @classmethod
    def begin(cls, run: Location) -> Self:
        (run / "launches").require_writable()
        number = len(_launches(run)) + 1
        while not (run / f"launches/{number:04}/begun.txt").create(datetime.now(UTC).isoformat().encode()):
            number += 1
        return cls(run, run / f"launches/{number:04}")

    def stage(self, outputs: Mapping[str, bytes | Location]) -> dict[str, Location]:
        """Keep outputs under this launch. A Location is a file of this run that never changes."""
        staged = {}
        for name, content in outputs.items():
            staged[name] = content if isinstance(content, Location) else self.folder / f"outputs/{name}"
            if isinstance(content, bytes):
                staged[name].write_bytes(content)
        return staged

    def publish(self, outputs: Mapping[str, bytes | Location]) -> None:
        files = {name: file.uri.removeprefix(f"{self.run}/") for name, file in self.stage(outputs).items()}
        (self.folder / "outputs.json").create(record_bytes(Outputs(files=files)))
        shown = None
        while (closed := _closed(self.run))[-1] != shown:
            shown = closed[-1]
            _show(self.run, [record.read_record(Outputs) for record in closed])


def _launches(run: Location) -> list[Location]:
    return [folder for folder in (run / "launches").children() if folder.name.isdigit()]


def _closed(run: Location) -> list[Location]:
    return [record for folder in _launches(run) if (record := folder / "outputs.json").exists()]


def _show(run: Location, closed: list[Outputs]) -> None:
    newest = closed[-1].files
    # Records go last, the deepest first, so that none names a file that is not there yet.
    for name in sorted(
        newest, key=lambda name: (name == RUN_RECORD, name.endswith(".json"), -name.count("/"))
    ):
        source, target = run / newest[name], run / name
        if not name.endswith(".safetensors"):
            target.write_bytes(source.read_bytes())
        # Weights are named by their content, so one that is there and whole need not be copied again.
        elif not target.exists() or target.size() != source.size():
            target.remove()
            source.copy_to(target)
    for stale in {name for outputs in closed for name in outputs.files} - set(newest):
        file = run / stale
        file.remove()
        while (file := file.parent) != run and not file.children():
            file.remove()
