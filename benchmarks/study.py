"""Times whole studies, start-up and report included, beside the plain and the tuned peer on the same fits.

    python benchmarks/study.py [--manifest FILE --cells FOLDER] [--quick] [--studies cbam]

Without data it generates phantoms. Ingest is not timed, and the peers get their inputs already prepared.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from mammo_ray.datasets.building import build_here
from mammo_ray.datasets.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location
from mammo_ray.studies.inputs import prepare_shard, source_of
from mammo_ray.studies.naming import digest
from mammo_ray.training.allocator import KEEP_FREED_MEMORY
from mammo_ray.workflows.run import check

FULL = {"mstl": {"max_folds": 2, "epochs": 5}, "cbam": {"max_folds": 2, "epochs": 3}}
QUICK = {"max_folds": 1, "epochs": 1}
SIDES = ("ours", "tuned", "plain")


def peers_work(study: str, data: dict, changes: dict, folder: Path) -> Path:
    checked = check(study, data, Location.of(folder / "unused"), changes)
    fits, written = [], set()
    for fit in checked.agenda(gpu=False).plan.fits.values():
        source = source_of(fit, checked.cohort)
        size = source.settings.prepared_size
        for shard in source.shards if source not in written else ():
            for row in (row for table in prepare_shard(*shard, source.settings) for row in table.to_pylist()):
                pixels = np.frombuffer(row["pixels"], np.uint16).reshape(size, size)
                cv2.imwrite(
                    str(folder / f"{digest(study, row['picture'])}.png"), (pixels >> 8).astype(np.uint8)
                )
        written.add(source)
        rows = fit.partition.rows
        rows = rows.assign(image=[str(folder / f"{digest(study, name)}.png") for name in rows["picture"]])
        fits.append(
            {
                "name": fit.name,
                "arm": fit.arm,
                "parent": fit.parent and fit.parent.name,
                "classes": fit.partition.classes,
                "stage": fit.stage.model_dump(mode="json"),
                "files": {
                    role: part[["image", "label"]].to_dict("records") for role, part in rows.groupby("role")
                },
            }
        )
    (folder / "work.json").write_text(json.dumps(fits))
    return folder / "work.json"


def timed(side: str, study: str, data: dict, changes: dict, work: Path) -> tuple[float, dict]:
    with tempfile.TemporaryDirectory() as out:
        if side == "ours":
            options = [f"--data={name}={place}" for name, place in data.items()]
            options += [f"--set={key}={value}" for key, value in changes.items()]
            command = ["-m", "mammo_ray", "run", study, f"--out={out}", *options]
        else:
            command = [Path(__file__).with_name("peers.py"), side, work]
        environment = os.environ | (KEEP_FREED_MEMORY if side == "tuned" else {})
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *command], env=environment)
        seconds = time.perf_counter() - began
        if side != "ours":
            return seconds, json.loads(printed)
        arms = json.loads(Path(out, "results.json").read_text())["arms"]
        return seconds, {name: arm["auc"]["mean"] for name, arm in arms.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--manifest")
    parser.add_argument("--cells")
    parser.add_argument("--quick", action="store_true", help="one fold and one epoch")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--studies", nargs="+", choices=FULL, default=list(FULL))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        patients = 120 if options.quick else 650
        manifest = options.manifest or write_phantom_mammograms(Location.of(folder / "files"), patients)
        build_here("manifest", manifest, folder / "mammograms")
        build_here(
            "cells", options.cells or write_phantom_cells(Location.of(folder / "fields")), folder / "cells"
        )
        data = {name: folder / name for name in ("mammograms", "cells")}
        for study in options.studies:
            changes = QUICK if options.quick else FULL[study]
            work = peers_work(study, data, changes, folder)
            rounds = [
                {side: timed(side, study, data, changes, work) for side in options.sides}
                for _ in range(options.repeats)
            ]
            seconds = {side: [each[side][0] for each in rounds] for side in options.sides}
            for side, found in seconds.items():
                median = statistics.median(found)
                ratio = median / statistics.median(seconds[options.sides[0]])
                aucs = ", ".join(f"{arm} {auc:.3f}" for arm, auc in rounds[-1][side][1].items())
                print(
                    f"{study} {side:6}{median:7.0f} s ({min(found):.0f} to {max(found):.0f}) {ratio:5.2f}x  AUC {aucs}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
