"""Whole studies, start-up and report included. Ingest is not timed, and peers get their inputs prepared."""

import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from benchmarks.bench import MAMMO_RAY, Bench, timed
from mammo_ray.naming import digest
from mammo_ray.storage import Location
from mammo_ray.studies.preparation import preparation_of
from mammo_ray.training.allocator import KEEP_FREED_MEMORY
from mammo_ray.workflows.run import check

EPOCHS = {"mstl": 5, "cbam": 3, "recommended": 1}
# It costs Ray as much as a long fit does, and its own time hardly varies.
TINY_FIT = {
    "arms": ["control"],
    "max_folds": 1,
    "epochs": 10,
    "training.passes": 1,
    "network.backbone": "test_resnet",
    "network.pretrained": False,
    "input.size": 32,
}


def mstl(bench: Bench) -> None:
    _beside_peers(bench, "mstl")


def cbam(bench: Bench) -> None:
    _beside_peers(bench, "cbam")


def recommended(bench: Bench) -> None:
    """One epoch on the folds of `mstl`, scored by image as that is."""
    changes = _length(bench, "recommended")
    bench.row("`recommended`, one epoch", {"ours": lambda: _ours(bench, "recommended", changes)})


def rays_cost(bench: Bench) -> None:
    sides = {"ours": MAMMO_RAY, "without Ray": ["-m", "benchmarks.without_ray"]}
    bench.row(
        "One tiny fit",
        {
            name: lambda program=program: _ours(bench, "mstl", TINY_FIT, program)
            for name, program in sides.items()
        },
    )


def _length(bench: Bench, study: str) -> dict[str, int]:
    folds, epochs = (1, 1) if bench.quick else (2, EPOCHS[study])
    # The peers' epoch is one pass.
    return {"max_folds": folds, "epochs": epochs, "training.passes": 1}


def _beside_peers(bench: Bench, study: str) -> None:
    changes = _length(bench, study)
    work = cache(lambda: _peers_work(bench, study, changes))
    sides = {"ours": lambda: _ours(bench, study, changes)}
    sides |= {side: lambda side=side: _peer(side, work()) for side in ("tuned", "plain")}
    bench.row(f"`{study}` study", sides)


def _ours(bench: Bench, study: str, changes: dict, program: list[str] = MAMMO_RAY) -> tuple[float, str]:
    out = bench.new_folder()
    seconds, _ = timed(*program, *bench.run_arguments(study, out, changes), environment=KEEP_FREED_MEMORY)
    arms = json.loads((out / "results.json").read_text())["arms"]
    level = {name: arm["by_level"]["image"] if study == "recommended" else arm for name, arm in arms.items()}
    epochs = [
        epoch for file in out.glob("fits/*/fit.json") for epoch in json.loads(file.read_text())["history"]
    ]
    waited = sum(epoch["data_wait_seconds"] for epoch in epochs) / sum(epoch["seconds"] for epoch in epochs)
    aucs = _aucs({name: figures["auc"]["mean"] for name, figures in level.items()})
    return seconds, f"{aucs}; waiting for data {waited:.1%}"


def _peer(side: str, work: Path) -> tuple[float, str]:
    environment = KEEP_FREED_MEMORY if side == "tuned" else {}
    seconds, printed = timed("-m", "benchmarks.peers", side, work, environment=environment)
    return seconds, _aucs(json.loads(printed)["aucs"])


def _aucs(by_arm: dict[str, float]) -> str:
    return "AUC " + ", ".join(f"{arm} {auc:.3f}" for arm, auc in by_arm.items())


def _peers_work(bench: Bench, study: str, changes: dict) -> Path:
    """The same fits on the same folds, as PNG files and their settings."""
    folder = bench.new_folder()
    checked = check(study, bench.data, Location.of(folder / "unused"), changes)
    fits = checked.state(gpu=False).plan.fits.values()

    def file_of(picture: str) -> str:
        return str(folder / f"{digest(picture)}.png")

    for source in {preparation_of(fit, checked.cohort) for fit in fits}:
        shape = source.settings.prepared_shape
        tables = (table for shard in range(len(source.shards)) for table in source.tables(shard))
        for row in (row for table in tables for row in table.to_pylist()):
            pixels = np.frombuffer(row["pixels"], np.uint16).reshape(shape)
            cv2.imwrite(file_of(row["picture"]), (pixels >> 8).astype(np.uint8))
    described = [
        {
            "name": fit.name,
            "arm": fit.arm,
            "parent": fit.parent and fit.parent.name,
            "classes": fit.partition.classes,
            "stage": fit.stage.model_dump(mode="json"),
            "files": {
                role: rows.assign(image=rows["picture"].map(file_of))[["image", "label"]].to_dict("records")
                for role, rows in fit.partition.rows.groupby("role")
            },
        }
        for fit in fits
    ]
    (folder / "work.json").write_text(json.dumps(described))
    return folder / "work.json"
