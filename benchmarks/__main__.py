"""Times mammo-ray beside its peers, and prints a Markdown table. Without data it generates phantoms."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import ingest, interfaces, predict, report, start_up, studies
from benchmarks.bench import Bench

ROWS = {
    "mstl": studies.mstl,
    "cbam": studies.cbam,
    "recommended": studies.recommended,
    "ray": studies.rays_cost,
    "ingest": ingest.speed,
    "ingest-memory": ingest.memory,
    "predict": predict.speed,
    "report": report.speed,
    "start-up": start_up.speed,
    "interfaces": interfaces.speed,
}
SLOW = {"ingest-memory", "interfaces"}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--rows", nargs="+", choices=ROWS)
parser.add_argument("--manifest")
parser.add_argument("--cells")
parser.add_argument("--quick", action="store_true", help="one fold, one epoch and few files")
parser.add_argument("--repeats", type=int, default=1, help="more than 1 gives medians and their spread")
parser.add_argument("--no-peers", action="store_true", help="time only mammo-ray")
parser.add_argument("--work", type=Path, help="keep the generated data and the runs in this folder")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as scratch:
    folder = (options.work or Path(scratch)).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        folder, options.quick, options.repeats, not options.no_peers, options.manifest, options.cells
    )
    print("| Work | Side | Seconds | Times ours | |\n|---|---|---|---|---|")
    for name in options.rows or [name for name in ROWS if not (options.quick and name in SLOW)]:
        ROWS[name](bench)
if not (options.rows or options.quick):
    subprocess.run([sys.executable, "-m", "benchmarks.training"], check=True)
