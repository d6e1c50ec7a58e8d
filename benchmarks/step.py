"""Times the bare training step, ours beside the same network in ordinary PyTorch, and checks its gradients.

Needs only torch, timm, scikit-learn and pydantic, so it runs on any GPU machine from a checkout:

    PYTHONPATH=. python benchmarks/step.py [--backbone resnet50.tv_in1k] [--compile]

Each side runs in a process of its own, in turn. Weights are random, which does not change the work.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import timm
import torch
from torch import nn

from mammo_ray.settings import Augment, Input, Network, Stage, Training
from mammo_ray.training.allocator import KEEP_FREED_MEMORY
from mammo_ray.training.device import Compute
from mammo_ray.training.feed import Feed, Samples
from mammo_ray.training.loop import Loop
from mammo_ray.training.team import Team

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
SIDES = {
    "plain": "float32",
    "tuned": "mixed precision, channels-last, fused optimiser, allocator settings",
    "ours": "with its augmentation and the copy of each batch",
}


def mstl_stage(options: argparse.Namespace) -> Stage:
    return Stage(
        input=Input(unit="image", size=options.size),
        augment=Augment(rotation=30, shift=0.1, flip_horizontal=True, flip_vertical=True),
        network=Network(backbone=options.backbone, pretrained=False, dropout=0.6, dense=(1024, 8, 8)),
        training=Training(batch_size=options.batch, optimizer="adagrad", learning_rate=1e-3),
    )


def our_step(stage: Stage, compute: Compute) -> Callable[[], object]:
    count, size = stage.training.batch_size, stage.input.size
    pixels = np.random.default_rng(0).integers(0, 65535, (count, size, size), dtype=np.uint16)
    samples = Samples(np.arange(count), np.arange(count), np.arange(count) % 2)
    loop = Loop(stage, 0, pixels, compute, Team())
    learner = loop.learner(stage, classes=2)
    feed = Feed(pixels, stage, 0, loop.backbone.train(), compute)
    return lambda: loop.step([learner], next(feed.training(samples, 0)), steps_per_epoch=100)


def peer_step(stage: Stage, tuned: bool) -> Callable[[], object]:
    backbone = timm.create_model(stage.network.backbone, num_classes=0)
    widths = [backbone.num_features, *stage.network.dense]
    hidden = [layer for pair in map(nn.Linear, widths, widths[1:]) for layer in (pair, nn.ReLU())]
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = nn.Sequential(backbone, nn.Dropout(0.6), *hidden, nn.Linear(widths[-1], 2))
    model.to(DEVICE, memory_format=layout)
    optimizer = torch.optim.Adagrad(model.parameters(), 1e-3, fused=(tuned and DEVICE.type == "cpu") or None)
    compute = Compute.choose(DEVICE, "auto" if tuned else "float32")
    scaler, torch.backends.cudnn.benchmark = compute.scaler(), tuned
    count, size = stage.training.batch_size, stage.input.size
    pictures = torch.rand(count, 3, size, size, device=DEVICE).contiguous(memory_format=layout)
    labels = torch.arange(count, device=DEVICE) % 2

    def step() -> None:
        with compute.autocast():
            loss = nn.functional.cross_entropy(model(pictures), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def gradient_agreement(stage: Stage, compute: Compute) -> float:
    """The cosine between our backbone's gradient and that of untouched timm in eager float32."""
    ours = Loop(stage, 0, None, compute, Team()).backbone.eval()
    reference = timm.create_model(stage.network.backbone, num_classes=0).to(DEVICE)
    pictures = torch.randn(4, 3, stage.input.size, stage.input.size, device=DEVICE)
    # Random weights give sane activations only with statistics that fit them.
    torch.optim.swa_utils.update_bn([pictures], reference)
    ours.model.load_state_dict(reference.eval().state_dict())
    with compute.autocast():
        features = ours(pictures)
    features.square().mean().backward()
    reference(pictures).square().mean().backward()
    gradients = [torch.cat([value.grad.flatten() for value in net.parameters()]) for net in (ours, reference)]
    return nn.functional.cosine_similarity(*(each.double() for each in gradients), dim=0).item()


def rates(step: Callable[[], object], batch: int, rounds: int) -> list[float]:
    steps = 20 if DEVICE.type == "cuda" else 1
    found = []
    for _ in range(3 + rounds):
        began = time.perf_counter()
        for _ in range(steps):
            step()
        torch.get_device_module(DEVICE).synchronize()
        found.append(steps * batch / (time.perf_counter() - began))
    return found[3:]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backbone", default="efficientnet_b2.ra_in1k")
    parser.add_argument("--size", type=int, default=227)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    stage, compute = mstl_stage(options), Compute.choose(DEVICE, "auto", options.compile)
    if options.side:
        step = (
            our_step(stage, compute) if options.side == "ours" else peer_step(stage, options.side == "tuned")
        )
        print(json.dumps(rates(step, options.batch, options.rounds)))
        return

    print(
        f"{options.backbone}, {options.size} pixels, batch {options.batch}, {compute.device_name}, {compute.dtype}"
    )
    medians = {}
    for side, words in SIDES.items():
        environment = os.environ | ({} if side == "plain" else KEEP_FREED_MEMORY)
        found = json.loads(
            subprocess.check_output([sys.executable, *sys.argv, "--side", side], env=environment)
        )
        medians[side] = statistics.median(found)
        print(
            f"{side:6}{medians[side]:8.1f} images/s ({min(found):.1f} to {max(found):.1f})  {words}",
            flush=True,
        )
    for peer in ("plain", "tuned"):
        print(f"ours is {medians['ours'] / medians[peer]:.2f} times {peer}")
    for each in dict.fromkeys([Compute(DEVICE, torch.float32), compute]):
        print(
            f"gradient cosine against eager float32, in {each.dtype}: {gradient_agreement(stage, each):.4f}"
        )


if __name__ == "__main__":
    main()
