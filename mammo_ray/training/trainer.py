"""The epoch loop, for one fit or for several that share their batches and a fixed backbone.

It knows nothing of labels or heads: those are the task's.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.weights import load_weights
from mammo_ray.plugins import Plugin
from mammo_ray.tasks import augment
from mammo_ray.tasks.task import NetworkParts, Task
from mammo_ray.training.batches import Batch, BatchSource, Examples
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.history import Epoch
from mammo_ray.training.learner import Learner

T = TypeVar("T")

_CONSTANT_SPREAD = 1e-6
_CACHED_FEATURE_BYTES = 2**30


class Trainer:
    """Owns the backbone and its batches. Each learner gets the result that it would get alone."""

    def __init__(
        self,
        task: Task,
        seed: int,
        batches: BatchSource,
        compute: Compute,
        distributed: DistributedContext,
        weights: bytes | None = None,
        plugins: Sequence[Plugin] = (),
        fixed_copies: bool = False,
        on_batch: Callable[[float], None] = lambda epochs: None,
    ) -> None:
        """`on_batch` hears of every batch, with the epochs done so far as a fraction."""
        stage, alone = task.stage, distributed.world_size == 1
        torch.manual_seed(seed)
        self.backbone = Backbone(stage.network, stage.input, plugins)
        if weights:
            load_weights(self.backbone, weights)
        self._shape = self.backbone.output_shape()
        if not alone and compute.device.type == "cuda":
            self.backbone.model = convert_sync_batchnorm(self.backbone.model)
        compute.move(self.backbone, fast_kernels="cpu_kernels" in task.accelerators)
        # A graph overwrites gradients where accumulation must add to them, and cannot hold an exchange.
        graphs = "cuda_graphs" in task.accelerators and alone and stage.training.accumulate == 1
        # It would also replay whichever branch of a plug-in's Python ran while it was recorded.
        graphs &= self.backbone.of_timm
        self.forward = compute.fast_forward(self.backbone, graphs)
        self._shared = stage.network.fixed_backbone and "shared_backbone" in task.accelerators
        # Batch norm needs two samples on each worker.
        normed = self.backbone.has_batch_norm and stage.network.updates_batch_norm
        self._least = 2 * distributed.world_size if normed else 1
        self._task, self._seed, self._batches, self._fixed_copies = task, seed, batches, fixed_copies
        self._compute, self._distributed = compute, distributed
        self._on_batch, self._progress, self._waited = on_batch, 0.0, 0.0
        self._validation_features: dict[int, list[Tensor]] = {}

    def learner(self, task: Task, head_weights: bytes | None = None) -> Learner:
        torch.manual_seed(self._seed)
        head = task.build_head(self._shape)
        if head_weights:
            load_weights(head, head_weights)
        self._compute.move(head, fast_kernels="cpu_kernels" in task.accelerators)
        return Learner(task, self.backbone, head, self._compute)

    def epochs(
        self,
        learners: Sequence[Learner],
        train: Examples,
        validation: Examples,
        stop_epoch: int | None = None,
    ) -> Iterator[list[Learner]]:
        """Train to the end, or to `stop_epoch`. After each epoch, yields the learners that took part."""
        while going := [
            each for each in learners if not each.finished and each.epoch < (stop_epoch or math.inf)
        ]:
            epoch = min(each.epoch for each in going)
            active = [each for each in going if each.epoch == epoch]
            self._epoch(active, train, validation, epoch)
            yield active

    def step(self, learners: Sequence[Learner], batches: Sequence[Batch], steps_per_epoch: int) -> Tensor:
        """Gives each learner's summed loss, summed accuracy and count of samples, without waiting for the card."""
        totals = []
        for number, batch in enumerate(batches):
            # Dropout draws from the seed and the step, so resuming or sharing a trial changes nothing.
            entropy = [self._seed, learners[0].state.steps, self._distributed.rank, number]
            backbone_seed, head_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
            self._compute.reseed(backbone_seed)
            backbone = self._once([], partial(self._fast_features, trains=not self.backbone.settings.frozen))
            heads = [self._training_head(learner, head_seed) for learner in learners]
            networks = [NetworkParts(backbone, head, self.backbone.normalise) for head in heads]
            inputs, targets = self._task.augment(
                self._grey(batch), batch.targets, batch.generators, networks[0]
            )
            penalty_share = (number == 0) / self._distributed.world_size
            sums = [
                learner.backward(learner.task.loss(network, inputs, targets), batch.weight, penalty_share)
                for learner, network in zip(learners, networks, strict=True)
            ]
            totals.append(torch.stack(sums))
        for learner in learners:
            learner.update(steps_per_epoch, self._distributed)
        return torch.stack(totals).sum(0)

    def score(self, learners: Sequence[Learner], examples: Examples, views: int) -> list[Tensor]:
        """Each learner's outputs for every example, in float32, so that a saved model gives them anywhere."""
        with self._compute.exact():
            return self._outputs(learners, examples, views, lambda number: self._once([], self.backbone))

    def _epoch(self, learners: list[Learner], train: Examples, validation: Examples, epoch: int) -> None:
        began, self._waited = time.perf_counter(), 0
        steps = self._batches.steps_per_epoch(train, self._least)
        for module in (self.backbone, *(each.head for each in learners)):
            module.train()
        totals = torch.zeros(len(learners), 3, device=self._compute.device)
        for done, batches in enumerate(
            self._timed(self._batches.training(train, epoch, self._least)), start=1
        ):
            totals += self.step(learners, batches, steps)
            self._progress = epoch + done / steps
            self._on_batch(self._progress)
        self._distributed.all_reduce([totals])
        sums = totals.tolist()
        rate, waited = sums[0][2] / (time.perf_counter() - began), self._waited

        for module in (self.backbone, *(each.head for each in learners)):
            self._distributed.broadcast_buffers(module)
        scored = self._validation_outputs(learners, validation)
        seconds = time.perf_counter() - began
        for learner, (loss, hits, count), outputs in zip(learners, sums, scored, strict=True):
            figures = learner.task.figures(outputs, validation.targets) if outputs.isfinite().all() else {}
            record = Epoch(
                epoch=epoch + 1,
                train_loss=_finite(loss / count),
                train_accuracy=_finite(hits / count),
                **{f"validation_{name}": _finite(figures.get(name)) for name in ("loss", "accuracy", "auc")},
                seconds=seconds,
                images_per_second=rate,
                data_wait_seconds=waited,
            )
            learner.close_epoch(record, constant=bool((outputs - outputs[0]).abs().max() < _CONSTANT_SPREAD))

    def _validation_outputs(self, learners: Sequence[Learner], examples: Examples) -> list[Tensor]:
        fits = 4 * self._shape.numel() * len(examples) <= _CACHED_FEATURE_BYTES

        def backbone_for(number: int) -> Callable[[Tensor], Tensor]:
            kept = self._validation_features.setdefault(number, []) if fits else []
            return self._once(kept, partial(self._fast_features, trains=False))

        return self._outputs(learners, examples, 1, backbone_for)

    @torch.no_grad()
    def _outputs(
        self,
        learners: Sequence[Learner],
        examples: Examples,
        views: int,
        backbone_for: Callable[[int], Callable[[Tensor], Tensor]],
    ) -> list[Tensor]:
        for module in (self.backbone, *(each.head for each in learners)):
            module.eval()
        stage, mine = self._task.stage, []
        for number, batch in enumerate(
            self._batches.scoring(examples, max(1, stage.training.batch_size // views))
        ):
            grey, backbone = self._grey(batch), backbone_for(number)
            if self._fixed_copies:
                warps = augment.draw(stage.augment, batch.generators).warps
                grey = augment.warp(grey, augment.send(warps, grey.device), stage.input.shape)
            networks = [NetworkParts(backbone, each.head, self.backbone.normalise) for each in learners]
            pairs = zip(learners, networks, strict=True)
            mine.append([each.task.predict(network, grey, views).float().cpu() for each, network in pairs])
            self._on_batch(self._progress)
        everyones = [batch for share in self._distributed.all_gather(mine) for batch in share]
        return [torch.cat(parts) for parts in zip(*everyones, strict=True)]

    def _once(self, kept: list[Tensor], run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A shared backbone runs for its first caller, and `kept` holds the features for the others."""

        def features(pictures: Tensor) -> Tensor:
            if not kept:
                kept.append(run(pictures))
            return kept[0]

        return features if self._shared else run

    def _fast_features(self, pictures: Tensor, trains: bool) -> Tensor:
        with self._compute.autocast(), torch.set_grad_enabled(trains and torch.is_grad_enabled()):
            return self.forward(pictures)

    def _training_head(self, learner: Learner, seed: int) -> Callable[..., Any]:
        seeds = [seed]

        def head(*arguments: Any, **options: Any) -> Any:
            if seeds:
                self._compute.reseed(seeds.pop())
            with self._compute.autocast():
                output = learner.head(*arguments, **options)
            return output.float() if isinstance(output, Tensor) else output

        return head

    def _grey(self, batch: Batch) -> Tensor:
        return augment.to_grey(batch.pixels, self._compute.device)

    def _timed(self, items: Iterator[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
