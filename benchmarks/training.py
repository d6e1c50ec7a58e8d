"""Checks our training against eager float32, then times one fit of `mstl`'s mammogram stage beside the peers.

It needs no Ray, no data and no download, and takes a few minutes on a GPU:

    python -m benchmarks.training [--compile]

Each side runs in a process of its own, on generated pictures. Random weights do not change the work.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from mammo_ray.settings import Stage
from mammo_ray.studies.loading import load_study
from mammo_ray.tasks.registry import build_task
from mammo_ray.training.allocator import KEEP_FREED_MEMORY
from mammo_ray.training.batches import BatchLoader, Examples
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.trainer import Trainer

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# On a GPU, one fold of CBIS-DDSM's training set.
PICTURES = (
    {"train": 740, "validation": 246, "test": 16} if ON_GPU else {"train": 48, "validation": 16, "test": 2}
)
SIDES = ("ours", "tuned", "unfed", "plain")
# The first epochs choose kernels, record graphs and compile.
WARM_UP_EPOCHS = 2
LEAST_COSINE = {torch.float32: 0.999, torch.float16: 0.95, torch.bfloat16: 0.9}


def write_work(stage: Stage, folder: Path) -> Path:
    generator, size = np.random.default_rng(0), stage.input.size
    files = {
        role: [{"image": str(folder / f"{role}{n}.png"), "label": n % 2} for n in range(count)]
        for role, count in PICTURES.items()
    }
    for item in (item for items in files.values() for item in items):
        coarse = generator.integers(0, 256, (size // 4, size // 4), np.uint8)
        Image.fromarray(coarse).resize((size, size)).save(item["image"])
    fit = {"name": "fit", "arm": "arm", "parent": None, "classes": 2, "files": files}
    (folder / "work.json").write_text(json.dumps([fit | {"stage": stage.model_dump(mode="json")}]))
    return folder / "work.json"


def our_epoch_seconds(work: Path, compute: Compute) -> list[float]:
    (fit,) = json.loads(work.read_text())
    stage, items = Stage.model_validate(fit["stage"]), fit["files"]["train"] + fit["files"]["validation"]
    pixels = np.stack([np.asarray(Image.open(item["image"]), np.uint16) * 257 for item in items])
    labels = np.array([item["label"] for item in items])
    parts = np.split(np.arange(len(items)), [PICTURES["train"]])
    trainer = Trainer(
        build_task(stage), 0, BatchLoader(pixels, stage.training, 0), compute, DistributedContext()
    )
    learner = trainer.learner(build_task(stage))
    list(trainer.epochs([learner], *(Examples(part, part, {"label": labels[part]}) for part in parts)))
    return [epoch.seconds for epoch in learner.state.history]


def gradient_cosine(stage: Stage, compute: Compute) -> float:
    """Between our backbone's gradient and that of untouched timm in eager float32."""
    trainer = Trainer(build_task(stage), 0, None, compute, DistributedContext())
    ours, reference = (
        trainer.backbone.eval(),
        timm.create_model(stage.network.backbone, num_classes=0).to(DEVICE),
    )
    earlier, pictures = torch.randn(2, 4, 3, stage.input.size, stage.input.size, device=DEVICE)
    # Random weights give sane activations only with statistics that fit them.
    torch.optim.swa_utils.update_bn([pictures], reference)
    ours.model.load_state_dict(reference.eval().state_dict())
    with compute.exact():
        # Twice, so that a graph which ignored its new input would fail.
        for batch in (earlier, pictures):
            ours.zero_grad()
            with compute.autocast():
                features = trainer.forward(batch)
            features.square().sum().backward()
        reference(pictures).square().sum().backward()
    gradients = [torch.cat([value.grad.flatten() for value in net.parameters()]) for net in (ours, reference)]
    return torch.cosine_similarity(*(each.double() for each in gradients), dim=0).item()


def epoch_seconds(side: str, work: Path, compile: bool) -> list[float]:
    program = ["benchmarks.training", "--work"] if side == "ours" else ["benchmarks.peers", side]
    environment = os.environ | ({} if side == "plain" else KEEP_FREED_MEMORY)
    command = [sys.executable, "-m", *program, work, *(["--compile"] if compile else [])]
    return json.loads(subprocess.check_output(command, env=environment))["epoch_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=9 if ON_GPU else 5)
    parser.add_argument("--compile", action="store_true", help="for every side but plain")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES)
    parser.add_argument("--no-check", action="store_true")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    compute = Compute.choose(DEVICE, "auto", options.compile)
    if options.work:
        print(json.dumps({"epoch_seconds": our_epoch_seconds(options.work, compute)}))
        return

    study = load_study("mstl", {"network.pretrained": False, "epochs": options.epochs, "training.passes": 1})
    stage = study.arms["control"].stages[-1]
    print(f"{compute.device_name}, torch {torch.__version__}, {compute.dtype}")
    for each in () if options.no_check else dict.fromkeys([Compute(DEVICE, torch.float32), compute]):
        cosine = gradient_cosine(stage, each)
        print(f"gradient cosine against eager float32, in {each.dtype}: {cosine:.4f}", flush=True)
        if not cosine >= LEAST_COSINE[each.dtype]:
            sys.exit("Our gradients are wrong on this device.")
    with tempfile.TemporaryDirectory() as folder:
        work, medians = write_work(stage, Path(folder)), {}
        for side in options.sides:
            found = epoch_seconds(side, work, options.compile)
            steady = found[WARM_UP_EPOCHS:]
            medians[side] = statistics.median(steady)
            print(
                f"{side:6}{medians[side]:7.3f} s an epoch ({min(steady):.3f} to {max(steady):.3f}), "
                f"{medians[side] / medians[options.sides[0]]:.2f} times {options.sides[0]}; "
                f"warming up adds {sum(found) - len(found) * medians[side]:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
