"""The `ingest` and `inspect` commands."""

from typing import Annotated, Any

import typer


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def ingest(
    context: typer.Context,
    format: Annotated[
        str,
        typer.Argument(
            metavar="FORMAT", help="manifest, cells, dicom, cbis-ddsm, ddsm, inbreast, mias or folders."
        ),
    ],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The manifest, or the download's folder.")],
    dataset: Annotated[
        str | None, typer.Argument(metavar="DATASET", help="A new folder, local or s3://.")
    ] = None,
    source_name: Annotated[
        str | None,
        typer.Option(
            "--source", metavar="NAME", help="Whose patient ids these are. Equal ids of two sources differ."
        ),
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out faulty rows and files, and list them on the card.")
    ] = False,
    duplicates: Annotated[
        str | None,
        _option("join|drop", "One picture under two patients: take them as one, or keep only the first."),
    ] = None,
    write_manifest: Annotated[
        str | None, _option("FILE.csv", "Write the rows out for editing. Without DATASET, do only that.")
    ] = None,
    table: Annotated[
        str | None,
        typer.Option(
            "--table", "--labels", metavar="PATH", help="The labels or case tables, if not in SOURCE."
        ),
    ] = None,
    all_findings: Annotated[
        bool, typer.Option("--all-findings", help="Collections: also findings other than masses.")
    ] = False,
    masses_only: Annotated[
        bool, typer.Option("--masses-only", help="inbreast: leave out normal images too.")
    ] = False,
    key_file: Annotated[str | None, _option("FILE", "dicom: the secret for hashing ids.")] = None,
    patient_pattern: Annotated[
        str | None, _option("REGEX", "folders, cells: its first group finds the patient or well in a path.")
    ] = None,
    file_is_patient: Annotated[
        bool, typer.Option("--file-is-patient", help="folders: no two files share a patient.")
    ] = False,
    min_size: Annotated[int | None, _option("PIXELS", "cells: least width and height. Default 12.")] = None,
    patch_size: Annotated[int | None, _option("PIXELS", "cells: resize each patch to this side.")] = None,
    per_line: Annotated[int | None, _option("N", "cells: most patches for each line. Default 200.")] = None,
) -> None:
    """Turn a manifest, a download or a hospital's export into a dataset."""
    from mammo_ray.errors import UserError
    from mammo_ray.workflows import ingest as workflow
    from mammo_ray.workflows.inspect import summary

    options = {
        name: value
        for name, value in context.params.items()
        if name not in ("format", "source", "dataset", "write_manifest")
        and value is not None
        and value is not False
    }
    if not (dataset or write_manifest):
        raise UserError("DATASET is missing. Give a new folder for the dataset, or --write-manifest.")
    if write_manifest:
        typer.echo(workflow.write_manifest(format, source, write_manifest, **options))
    if dataset:
        typer.echo(summary(workflow.ingest(format, source, dataset, **options)))


def inspect(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="Local or s3://.")],
    sheet: Annotated[
        str | None, _option("FILE.png", "Where to write the contact sheet. By default, into DATASET.")
    ] = None,
) -> None:
    """Show a dataset's counts, balance and notes, and write a contact sheet."""
    from mammo_ray.workflows.inspect import inspect as describe

    typer.echo(describe(dataset, sheet))
