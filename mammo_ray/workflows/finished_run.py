"""A run as Python sees it: its figures and tables as DataFrames."""

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from mammo_ray.errors import UserError
from mammo_ray.storage import Location, LocationLike
from mammo_ray.studies.records import RunRecord
from mammo_ray.studies.run_folder import RUN_RECORD

if TYPE_CHECKING:
    from mammo_ray.inference.model import Model


@dataclass(frozen=True)
class PlannedFit:
    label: str
    name: str
    after: str | None
    samples: int
    epochs: int
    finished: bool
    steps: int
    """Optimiser steps over all epochs."""


@dataclass(frozen=True)
class Run:
    """What `run` and `open_run` give. Its tables are read from the run's folder when they are asked for."""

    folder: Location
    results: dict[str, Any] = field(repr=False)
    """The content of `results.json`; empty for a dry run."""
    fits: list[PlannedFit] = field(default_factory=list, repr=False)
    """The plan as it stood before this launch; empty for a run that was only opened."""

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each arm, with each metric's mean and the ends of its 95% interval."""
        rows = {
            arm: {
                name + suffix: figure[key]
                for name, figure in figures.items()
                if isinstance(figure, dict) and {"mean", "low", "high"} <= figure.keys()
                for key, suffix in (("mean", ""), ("low", "_low"), ("high", "_high"))
            }
            for arm, figures in self.results.get("arms", {}).items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("arm")

    @property
    def comparisons(self) -> pd.DataFrame:
        """A row for each comparison that the study named."""
        return pd.json_normalize(self.results.get("comparisons", []), sep="_")

    @property
    def predictions(self) -> pd.DataFrame:
        """A row for each validation, test and external sample of each arm, fold and seed."""
        return (self.folder / "predictions.parquet").read_table()

    @property
    def splits(self) -> pd.DataFrame:
        """Each sample's role in each fold."""
        return (self.folder / "splits.parquet").read_table()

    @property
    def samples(self) -> pd.DataFrame:
        """The tested and external samples, with their kept columns."""
        return (self.folder / "samples.parquet").read_table()

    @property
    def history(self) -> pd.DataFrame:
        """A row for each epoch of each arm's fits."""
        return pd.DataFrame(
            {"arm": arm, **fit.model_dump(include={"stage", "member", "seed", "fold"}), **epoch.model_dump()}
            for arm, summary in (self.folder / RUN_RECORD).read_record(RunRecord).arms.items()
            for fit in summary.fits
            for epoch in (fit.record.history if fit.record else ())
        )

    def model(self, arm: str, plugins: LocationLike | list[LocationLike] | None = None) -> "Model":
        """The arm's saved model. `plugins` is as for `load_model`."""
        from mammo_ray.inference.model import load_model

        return load_model(self.folder / f"models/{arm}", plugins or ())


def open_run(folder: LocationLike) -> Run:
    """Open a run that has ended, without Ray or training.

    Args:
        folder: What was given to `run` as `out`, local or in a bucket.

    Returns:
        The run, with `summary`, `comparisons`, `predictions`, `history`, `splits` and `samples` as DataFrames.

    Example:
        >>> run = mammo_ray.open_run("runs/first")
        >>> run.summary[["auc", "auc_low", "auc_high"]]
    """
    location = Location.of(folder)
    location.require_reachable()
    if not (location / RUN_RECORD).exists():
        raise UserError(
            f"{location} is not a finished run: it has no {RUN_RECORD}. Run its study to the end."
        )
    (location / RUN_RECORD).read_record(RunRecord)
    return Run(location, json.loads((location / "results.json").read_bytes()))
