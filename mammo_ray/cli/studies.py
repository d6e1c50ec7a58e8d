"""`run` and `demo`."""

from typing import TYPE_CHECKING, Annotated

import typer

from mammo_ray.errors import UserError

if TYPE_CHECKING:
    from mammo_ray.workflows.finished_run import Run


def run(
    study: Annotated[
        str,
        typer.Argument(
            help="A study file, or a preset: recommended, mstl-quick, mstl, mstl-robustness, mstl-vs-conventional, "
            "mstl-vs-patch, cbam, leakage and others."
        ),
    ],
    out: Annotated[str, typer.Option(metavar="RUN", help="The run folder. Give the same one to continue.")],
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=DATASET", help="mammograms, cells or external. Repeat a name to mix."),
    ] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as epochs=5 or max_folds=1.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the fits and train nothing.")] = False,
) -> None:
    """Run a study, or continue one."""
    from mammo_ray.studies.loading import parse_changes
    from mammo_ray.workflows.run import run as run_study

    datasets: dict[str, list[str]] = {}
    for assignment in data or []:
        name, _, folder = assignment.partition("=")
        if not folder:
            raise UserError(f"--data {assignment}: write NAME=DATASET, as in --data mammograms={name}.")
        datasets.setdefault(name, []).append(folder)
    try:
        done = run_study(study, datasets, out, parse_changes(changes or []), dry_run)
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command continues the run.", err=True)
        raise
    _print_plan(done) if dry_run else _print_outcome(done)


def demo(out: Annotated[str, typer.Option(metavar="DIR", help="Where to write.")] = "runs/demo") -> None:
    """Run the whole staged study on generated phantoms, with a small network."""
    from mammo_ray.storage import Location
    from mammo_ray.workflows.demo import demo as run_demo

    print(
        "These mammograms and cells are generated phantoms. The figures say nothing of real patients.",
        flush=True,
    )
    _print_outcome(run_demo(Location.of(out)))
    print(
        "Next, ingest your own data and run this study on it:\n"
        "  mammo-ray run mstl-quick --data mammograms=DATASET --data cells=DATASET --out runs/first"
    )


def _print_outcome(done: "Run") -> None:
    from mammo_ray.report.terminal import print_results

    print_results(done.results)
    print(f"Report: {done.folder / 'report.html'}")


def _print_plan(planned: "Run") -> None:
    width = max(len(fit.label) for fit in planned.fits)
    for fit in planned.fits:
        state = "finished" if fit.finished else "to train"
        after = f"  after {fit.after}" if fit.after else ""
        length = f"{fit.epochs} epochs of {fit.samples:,} samples, {fit.steps:,} steps"
        print(f"{fit.label:{width}}  {fit.name[:8]}  {state}  {length}{after}")
    print(f"{len(planned.fits)} fits, {sum(not fit.finished for fit in planned.fits)} to train.")
