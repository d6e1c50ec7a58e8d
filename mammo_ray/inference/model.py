"""A saved model, as users load and call it."""

import os
from collections.abc import Sequence

import pandas as pd

from mammo_ray.errors import UserError
from mammo_ray.inference.record import ModelRecord, read_model_record
from mammo_ray.inference.scorer import Scorer
from mammo_ray.inference.scoring import score_here, scores_table
from mammo_ray.inference.sources import BoxGiven, Scorable, SpacingGiven, open_source
from mammo_ray.plugins import Plugin, read_plugins
from mammo_ray.process import environment
from mammo_ray.storage import Location, LocationLike


class Model(Scorer):
    """What `load_model` gives. Its `record` holds the thresholds, settings and figures of `model.json`."""

    @environment()
    def predict(
        self, source: Scorable, box: BoxGiven = None, spacing_mm: SpacingGiven = None
    ) -> pd.DataFrame:
        """Score images in this process, and write nothing.

        Args:
            source: An image file, a manifest or a dataset; one image as an array of rows by columns; or a
                DataFrame with a manifest's columns, whose paths count from the current folder.
            box: One image's lesion as x, y, width and height, in pixels from the top left.
            spacing_mm: One image's pixel size, as one number or as x and y, where its file gives none.

        Returns:
            A row for each sample, with the columns of `scores.csv` first.

        Example:
            >>> model.predict("new.dcm", box=(1210, 1840, 260, 240))["score"]
        """
        opened = open_source(source, self.record, box, spacing_mm)
        return scores_table(list(score_here(self, opened.parts, explain=None)), opened, self.record)


@environment()
def load_model(folder: LocationLike, plugins: LocationLike | Sequence[LocationLike] = ()) -> Model:
    """Open a saved model. No code in its folder is run.

    Args:
        folder: A run's `models/<arm>`, or one `fold-K` in it.
        plugins: The files or modules that register its network or task, if those are not built in.

    Returns:
        The model, whose `predict` gives scores.

    Example:
        >>> model = mammo_ray.load_model("runs/first/models/recommended")
        >>> scores = model.predict("manifest.csv")
    """
    location = Location.of(folder)
    record = read_model_record(location)
    given = [plugins] if isinstance(plugins, str | os.PathLike | Location) else plugins
    return Model(record, location, _needed(record, read_plugins(given), location))


def _needed(record: ModelRecord, given: tuple[Plugin, ...], folder: Location) -> tuple[Plugin, ...]:
    by_digest = {plugin.digest: plugin for plugin in given}
    for digest, module in record.plugins.items():
        if digest not in by_digest and any(plugin.module == module for plugin in given):
            raise UserError(
                f"The plug-in {module} has changed since {folder} was trained, so its scores could be wrong. "
                f"Give the version of that time, which the run keeps in plugins/{digest}."
            )
        if digest not in by_digest:
            raise UserError(
                f"{folder} needs the plug-in {module}, and a model runs no code of its own accord. "
                f"If you trust that code, add --plugin {module}.py, or plugins=[...] in Python."
            )
    return tuple(by_digest[digest] for digest in record.plugins)
