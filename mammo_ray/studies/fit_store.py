"""Where fits keep their checkpoints, weights, scores and records.

An attempt writes only under its own prefix, and closing files are created once. So any number of launches
can work here at a time: the worst that they can do is repeat each other's work.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from safetensors import SafetensorError, deserialize

from mammo_ray.errors import UserError
from mammo_ray.storage import Location, Record, record_bytes
from mammo_ray.studies.plan import Fit, InitialWeights
from mammo_ray.studies.records import FitRecord
from mammo_ray.training.history import Epoch

Component = Literal["backbone", "head"]
COMPONENTS: tuple[Component, ...] = ("backbone", "head")


class Rung(Record):
    """Where a candidate stood at one of a search's rungs."""

    validation_auc: float | None
    history: Sequence[Epoch] = ()
    """Up to the rung."""


@dataclass(frozen=True)
class FitStore:
    run: Location

    def initial_weights(self, initial: InitialWeights, component: Component) -> Location:
        return self.run / f"weights/{initial.name}-{component}.safetensors"

    def attempt_weights(self, fit: Fit, attempt: str, component: Component) -> Location:
        return self._folder(fit) / f"{attempt}/{component}.safetensors"

    def weights(self, fit: Fit, component: Component, record: FitRecord | None = None) -> Location:
        """Of a finished fit. Giving its `record` saves a request."""
        return self.attempt_weights(
            fit, (record or self._record(fit).read_record(FitRecord)).attempt, component
        )

    def starting_weights(self, fit: Fit, component: Component) -> Location | None:
        if fit.parent:
            return self.weights(fit.parent, component) if component == "backbone" else None
        if fit.initial and (component == "backbone" or fit.initial.with_head):
            return self.initial_weights(fit.initial, component)
        return None

    def record(self, fit: Fit) -> FitRecord | None:
        with suppress(FileNotFoundError):
            return self._record(fit).read_record(FitRecord)
        return None

    def close(self, fit: Fit, record: FitRecord) -> bool:
        """False if another attempt closed the fit first."""
        first = self._record(fit).create(record_bytes(record))
        if not first:
            (self._folder(fit) / record.attempt).remove()
        self.drop_checkpoints(fit)
        return first

    def save_checkpoint(self, fit: Fit, attempt: str, epoch: int, data: bytes) -> None:
        checkpoint = self._folder(fit) / f"checkpoints/{epoch:06}-{attempt}.pt"
        checkpoint.write_bytes(data)
        for older in self.checkpoints(fit):
            if older < checkpoint and older.name.endswith(f"{attempt}.pt"):
                older.remove()

    def checkpoints(self, fit: Fit) -> list[Location]:
        """Oldest first."""
        return [file for file in (self._folder(fit) / "checkpoints").children() if file.name.endswith(".pt")]

    def latest_checkpoint(self, fit: Fit) -> Location | None:
        """The newest that is sound. A damaged one is renamed, and the fit goes back to before it."""
        for checkpoint in reversed(self.checkpoints(fit)):
            data = checkpoint.read_bytes()
            with suppress(zipfile.BadZipFile, ValueError):
                if zipfile.ZipFile(io.BytesIO(data)).testzip() is None:
                    return checkpoint
            checkpoint.copy_to(checkpoint.parent / f"{checkpoint.name}.damaged")
            checkpoint.remove()
        return None

    def drop_checkpoints(self, fit: Fit) -> None:
        for checkpoint in (self._folder(fit) / "checkpoints").children():
            if ".pt" in checkpoint.name:
                checkpoint.remove()

    def discard_damaged(self, fit: Fit) -> list[Location]:
        """Removes what cannot be trusted, so that it is made again. Gives the files at fault."""
        files = [file for file in self._folder(fit).children() if file.name.endswith(".json")]
        damaged = [file for file in files if not _is_json(file)]
        for file in damaged:
            file.remove()
        if (record := self.record(fit)) and record.outcome != "diverged":
            weights = {
                self.weights(fit, component, record): record.checksums.get(component)
                for component in COMPONENTS
            }
            damaged += (
                lost := [file for file, checksum in weights.items() if not holds_weights(file, checksum)]
            )
            record = None if lost else record
        if damaged and not record:
            # Scores go first, because they must never outlive the weights that gave them.
            for file in sorted(files, key=lambda file: file == self._record(fit)):
                if file.name.startswith(("scores-", "fit.")):
                    file.remove()
        return damaged

    def rung(self, fit: Fit, epoch: int) -> Rung | None:
        with suppress(FileNotFoundError):
            return self._rung(fit, epoch).read_record(Rung)
        return None

    def save_rung(self, fit: Fit, epoch: int, rung: Rung) -> None:
        self._rung(fit, epoch).create(record_bytes(rung))

    def has_scores(self, fit: Fit) -> bool:
        return self._scores(fit).exists()

    def outputs(self, fit: Fit) -> np.ndarray:
        """One row for each of `fit.partition.scored`, which is checked."""
        stored = json.loads(self._scores(fit).read_bytes())
        outputs = np.array(stored["logits"], dtype=np.float64)
        if stored["keys"] != fit.partition.scored["key"].tolist() or len(outputs) != len(stored["keys"]):
            raise RuntimeError(f"{fit.label} did not score each of its samples exactly once.")
        return outputs

    def save_outputs(self, fit: Fit, keys: np.ndarray, outputs: np.ndarray) -> None:
        self._scores(fit).create(json.dumps({"keys": keys.tolist(), "logits": outputs.tolist()}).encode())

    def _folder(self, fit: Fit) -> Location:
        return self.run / f"fits/{fit.name}"

    def _record(self, fit: Fit) -> Location:
        return self._folder(fit) / "fit.json"

    def _rung(self, fit: Fit, epoch: int) -> Location:
        return self._folder(fit) / f"cut-{epoch}.json"

    def _scores(self, fit: Fit) -> Location:
        return self._folder(fit) / f"scores-{fit.scores_name}.json"


def holds_weights(file: Location, checksum: str | None = None) -> bool:
    """Without a checksum, only a missing or cut file is noticed."""
    with suppress(UserError, SafetensorError):
        data = file.read_checked(checksum, "")
        return bool(checksum) or deserialize(data) is not None
    return False


def _is_json(file: Location) -> bool:
    with suppress(ValueError):
        return json.loads(file.read_bytes()) is not None
    return False
