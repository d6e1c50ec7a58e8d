"""Entry points for `ray job submit`."""

import os
import shlex
import sys

from mammo_ray.cli import main


def job(command: str) -> None:
    """Run `command` with the script's arguments."""
    arguments = sys.argv[1:]
    if command == "predict" and not _names(arguments) & {"--out", "--help"}:
        remedy = "Add one, such as --out s3://my-bucket/scores/new.csv."
        print(
            f"mammo-ray: A job needs --out, because its own folder does not last. {remedy}", file=sys.stderr
        )
        sys.exit(2)
    main([command, *arguments])


def preset_job(preset: str) -> None:
    """Run a preset. The cluster's MAMMO_RAY_JOB_ARGS come first, unless the user gives an `--out` or the same data."""
    arguments = sys.argv[1:]
    defaults = shlex.split(os.environ.get("MAMMO_RAY_JOB_ARGS", "").replace("{job}", preset))
    own = _names(arguments) & ({"--out"} | _names(defaults) & {"mammograms", "cells", "external"})
    main(["run", preset, *([] if own else defaults), *arguments])


def _names(arguments: list[str]) -> set[str]:
    return {argument.removeprefix("--data=").partition("=")[0] for argument in arguments}
