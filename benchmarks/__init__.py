"""Run from the repository's root: `python -m benchmarks --help`."""

import sys
from pathlib import Path

# The tests' synthetic runs and their one-machine cluster serve here too.
sys.path += [str(Path(__file__).parents[1] / name) for name in ("tests", "tests/report", "tests/cluster")]
