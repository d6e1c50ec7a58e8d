"""The `report` command."""

from typing import Annotated

import typer


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, local or s3://.")],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="Folder for the page, figures and tables. By default the run, or a folder inside the first.",
        ),
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Leave out patient pictures, ids and paths.")
    ] = False,
) -> None:
    """Write a run's report again, or set several runs side by side."""
    from mammo_ray.workflows.report import report as write_report

    typer.echo(f"Report: {write_report(runs, out, share)}")
