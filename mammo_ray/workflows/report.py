"""Make a report again from finished runs, without Ray or training."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mammo_ray.errors import UserError
from mammo_ray.report.contents import read_run
from mammo_ray.report.page import PAGE, render_report
from mammo_ray.storage import Location, LocationLike


def report(
    runs: LocationLike | Sequence[LocationLike], out: LocationLike | None = None, share: bool = False
) -> Location:
    """Write the page with its figures and tables into the folder `out`, and return the page.

    By default `out` is the run itself. A shared report goes to `shared/` inside the first run, and one of
    several runs to `side-by-side/`, so that neither replaces the run's own.
    """
    given = [runs] if isinstance(runs, str | os.PathLike | Location) else runs
    locations = list(dict.fromkeys(Location.of(run) for run in given))
    if not locations:
        raise UserError("No run was given. Name at least one folder that `mammo-ray run` wrote.")
    contents = [read_run(location) for location in locations]
    if len({run.name for run in contents}) < len(contents):
        contents = [
            replace(run, name=f"{location.parent.name}/{run.name}")
            for run, location in zip(contents, locations, strict=True)
        ]
    folder = _destination(locations, out, share)
    files = render_report(contents, share)
    try:
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Name another folder with --out.") from error
    return folder / PAGE


def _destination(runs: list[Location], out: LocationLike | None, share: bool) -> Location:
    subfolder = "-".join(["side-by-side"] * (len(runs) > 1) + ["shared"] * share)
    if out is None:
        return runs[0] / (subfolder or ".")
    folder = Location.of(out)
    folder.require_reachable()
    if folder.name.endswith(".html"):
        raise UserError(f"--out is {folder}, but it must be a folder: {PAGE} comes with figures and tables.")
    if (folder / "run.json").exists() and (subfolder or folder != runs[0]):
        raise UserError(f"--out is {folder}, a run whose own report would be replaced. Name another folder.")
    return folder
