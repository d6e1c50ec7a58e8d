"""Entry points for `ray job submit`."""

import os
import shlex
import sys

from mammo_ray.cli import main


def job(command: str) -> None:
    """Run `command` with the script's arguments."""
    main([command, *sys.argv[1:]])


def preset_job(preset: str) -> None:
    """Run a preset. Given no `--out`, the cluster's MAMMO_RAY_JOB_ARGS come before the script's arguments."""
    arguments = sys.argv[1:]
    if not any(argument.partition("=")[0] == "--out" for argument in arguments):
        arguments = shlex.split(os.environ.get("MAMMO_RAY_JOB_ARGS", "").replace("{job}", preset)) + arguments
    main(["run", preset, *arguments])
