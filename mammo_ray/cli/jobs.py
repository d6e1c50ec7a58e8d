"""Entry points for `ray job submit`."""

import os
import shlex
import sys

from mammo_ray.cli import main


def job(*command: str) -> None:
    """Run `command` with the script's arguments or, given none, with those in MAMMO_RAY_JOB_ARGS."""
    main([*command, *(sys.argv[1:] or shlex.split(os.environ.get("MAMMO_RAY_JOB_ARGS", "")))])
