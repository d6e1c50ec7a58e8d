"""`predict` with `recommended`'s five folds, beside a plain loop over the same networks."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.bench import MAMMO_RAY, Bench, seconds_of
from mammo_ray.inference.record import MODEL_RECORD, read_model_record
from mammo_ray.ingestion.phantoms import write_phantom_mammograms
from mammo_ray.storage import Location, record_bytes

FOLDS = 5
AGREEMENT = 1e-4


def speed(bench: Bench) -> None:
    from benchmarks.ingest import write_manifest

    model, out = _model(bench), bench.new_folder()
    rows = pd.read_csv(bench.manifest, dtype=str).head(16 if bench.quick else 128)
    rows["image"] = [Path(bench.manifest).resolve().parent / name for name in rows["image"]]
    rows.drop(columns="label").to_csv(manifest := out / "manifest.csv", index=False)

    def plain() -> tuple[float, str]:
        seconds, _ = seconds_of("-m", "benchmarks.predict", model, manifest, out / "plain.csv")
        gap = (pd.read_csv(out / "plain.csv")["score"] - pd.read_csv(out / "ours.csv")["score"]).abs().max()
        if not gap < AGREEMENT:
            sys.exit(f"The plain loop's scores differ from ours by {gap}.")
        return seconds, f"scores agree to {gap:.0e}"

    command = [*MAMMO_RAY, "predict", f"--out={out / 'ours.csv'}", model]
    bench.row(
        f"`predict`, {len(rows)} lesions", {"ours": lambda: seconds_of(*command, manifest), "plain": plain}
    )
    dicom = write_manifest(bench.folder, 1).parent / "images/0.dcm"
    bench.row("`predict`, one DICOM", {"ours": lambda: seconds_of(*command, dicom, "--box=700,1800,240,210")})


def _model(bench: Bench) -> Path:
    """One briefly trained fold, copied five times: that is as much work to load and run as five real ones."""
    run = bench.folder / "to-predict"
    if not run.exists():
        few = write_phantom_mammograms(Location.of(bench.new_folder()), 12)
        seconds_of(*MAMMO_RAY, "ingest", "manifest", few, few.parent / "data")
        changes = ["--set=epochs=1", "--set=max_folds=1", "--set=split={folds: 3, validation: 0.5}"]
        seconds_of(
            *MAMMO_RAY, "run", "recommended", f"--data=mammograms={few.parent}/data", f"--out={run}", *changes
        )
    source, model = Location.of(run / "models/recommended/fold-0"), Location.of(bench.new_folder())
    record = read_model_record(source)
    (fold,), record.folds = record.folds, []
    for number in range(FOLDS):
        record.folds.append(copy := fold.model_copy(deep=True))
        for network in copy.networks:
            for part in ("backbone", "head"):
                name = getattr(network, part)
                (model / f"{number}-{name}").write_bytes((source / name).read_bytes())
                setattr(network, part, f"{number}-{name}")
    (model / MODEL_RECORD).write_bytes(record_bytes(record))
    return Path(model.path)


def plain_loop(model: Path, manifest: Path, out: Path) -> None:
    """One lesion, one network and one flip at a time, in float32. Decoding and cropping are ours."""
    import torch
    from safetensors.torch import load_file

    from mammo_ray.imaging.preparation import prepare
    from mammo_ray.ingestion.cases import cases_from_rows
    from mammo_ray.ingestion.extraction import extract
    from mammo_ray.ingestion.tables import read_table
    from mammo_ray.networks.backbone import Backbone
    from mammo_ray.networks.head import Head
    from mammo_ray.settings import Stage
    from mammo_ray.tasks.augment import centre_crop, to_grey, turned

    def loaded(saved: dict) -> tuple:
        stage = Stage.model_validate(saved["stage"])
        backbone = Backbone(stage.network, stage.input).eval()
        head = Head(stage.network, backbone.output_shape(), 2).eval()
        backbone.load_state_dict(load_file(model / saved["backbone"]))
        head.load_state_dict(load_file(model / saved["head"]))
        return stage, backbone, head

    def logit(picture, stage, backbone, head) -> float:
        grey = centre_crop(
            to_grey(prepare(picture, stage.input)[None], torch.device("cpu")), stage.input.shape
        )
        views = (backbone.normalise(turned(grey, view)) for view in range(stage.test_views))
        return np.mean([head(backbone(view)).diff().item() for view in views])

    torch.set_grad_enabled(False)
    folds = json.loads((model / MODEL_RECORD).read_text())["folds"]
    networks = [[loaded(saved) for saved in fold["networks"]] for fold in folds]
    slopes, intercepts = (
        np.array([fold["calibration"][key] for fold in folds]) for key in ("slope", "intercept")
    )
    scores = {}
    table = Location.of(manifest)
    for case in cases_from_rows(read_table(table, ["image"]), table.parent, to_ingest=False)[0]:
        found = extract(case)
        for entry in case.entries:
            picture = found.lesions[entry.sample_id].picture
            logits = np.array([[logit(picture, *network) for network in fold] for fold in networks]).mean(1)
            scores[entry.order] = np.mean(1 / (1 + np.exp(-slopes * logits - intercepts)))
    with out.open("w", newline="") as file:
        csv.writer(file).writerows([["score"], *([scores[row]] for row in sorted(scores))])


if __name__ == "__main__":
    plain_loop(*map(Path, sys.argv[1:]))
