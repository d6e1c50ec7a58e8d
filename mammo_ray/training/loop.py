"""The epoch loop, for one fit or for several that share their batches and a fixed backbone."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor
from torch.nn import functional

from mammo_ray.evaluation.metrics import auc
from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.classifier import load_weights, log_odds
from mammo_ray.networks.head import Head
from mammo_ray.settings import Stage
from mammo_ray.training.device import Compute
from mammo_ray.training.feed import Batch, Feed, Pixels, Samples
from mammo_ray.training.history import Epoch
from mammo_ray.training.learner import Learner
from mammo_ray.training.team import Team

_CONSTANT_SPREAD = 1e-6
_CACHED_FEATURE_BYTES = 2**30


class Loop:
    """Owns the backbone and its batches. Each learner gets the result that it would get alone."""

    def __init__(
        self,
        stage: Stage,
        seed: int,
        pixels: Pixels,
        compute: Compute,
        team: Team,
        weights: bytes | None = None,
        fixed_copies: bool = False,
        on_batch: Callable[[float], None] = lambda epochs: None,
    ) -> None:
        """`on_batch` hears of every batch, with the epochs done so far as a fraction."""
        torch.manual_seed(seed)
        self.backbone = Backbone(stage.network, stage.input)
        if weights:
            load_weights(self.backbone, weights)
        self._shape = self.backbone.output_shape()
        if team.size > 1 and compute.device.type == "cuda":
            self.backbone.model = convert_sync_batchnorm(self.backbone.model)
        compute.place(self.backbone)
        self.forward = compute.fast_forward(self.backbone, alone=team.size == 1)
        self._fixed = stage.network.fixed_backbone
        self._seed, self._compute, self._team = seed, compute, team
        self._feed = Feed(pixels, stage, seed, self.backbone, compute, team, fixed_copies)
        self._on_batch, self._progress = on_batch, 0.0
        self._validation_features: list[Tensor] | None = None

    def learner(self, stage: Stage, classes: int, head_weights: bytes | None = None) -> Learner:
        torch.manual_seed(self._seed)
        head = Head(stage.network, self._shape, classes)
        if head_weights:
            load_weights(head, head_weights)
        self._compute.place(head)
        return Learner(stage, self.backbone, head, self._compute)

    def epochs(
        self, learners: Sequence[Learner], train: Samples, validation: Samples, until: int | None = None
    ) -> Iterator[list[Learner]]:
        """Train to the end, or to epoch `until`. After each epoch, yields the learners that took part."""
        while going := [each for each in learners if not each.finished and each.epoch < (until or math.inf)]:
            epoch = min(each.epoch for each in going)
            active = [each for each in going if each.epoch == epoch]
            self._epoch(active, train, validation, epoch)
            yield active

    def step(self, learners: Sequence[Learner], batch: Batch, steps_per_epoch: int) -> Tensor:
        # Dropout draws from the seed and the step, so resuming or sharing a trial changes nothing.
        state = np.random.SeedSequence([self._seed, learners[0].standing.steps, self._team.rank])
        backbone_seed, head_seed = state.generate_state(2).tolist()
        self._reseed(backbone_seed)
        with self._compute.autocast(), torch.set_grad_enabled(not self.backbone.settings.frozen):
            features = self.forward(batch.pictures)
        totals = []
        for learner in learners:
            self._reseed(head_seed)
            totals.append(learner.step(features, batch, steps_per_epoch, self._team))
        return torch.stack(totals)

    def score(self, learners: Sequence[Learner], samples: Samples, views: int) -> list[Tensor]:
        """Each learner's logits for every sample, in float32, so that a saved model gives them anywhere."""
        each_view = [
            self._logits(learners, self._features(samples, view, exact=True)) for view in range(views)
        ]
        return [torch.stack(logits).mean(0) for logits in zip(*each_view, strict=True)]

    def _reseed(self, seed: int) -> None:
        device = self._compute.device
        on_card = device.type == "cuda"
        (
            torch.cuda.default_generators[device.index or 0] if on_card else torch.default_generator
        ).manual_seed(seed)

    def _epoch(self, learners: list[Learner], train: Samples, validation: Samples, epoch: int) -> None:
        began, self._feed.waited = time.perf_counter(), 0
        sizes = [len(step) for _, step in self._feed.epoch_steps(len(train), epoch)]
        steps, seen = len(sizes), sum(sizes)
        for module in (self.backbone, *(each.head for each in learners)):
            module.train()
        totals = torch.zeros(len(learners), 2, device=self._compute.device)
        for done, batch in enumerate(self._feed.training(train, epoch), start=1):
            totals += self.step(learners, batch, steps)
            self._progress = epoch + done / steps
            self._on_batch(self._progress)
        self._team.add_up([totals])
        means = (totals / seen).tolist()
        rate, waited = seen / (time.perf_counter() - began), self._feed.waited

        self._team.align_buffers(self.backbone)
        labels = torch.tensor(validation.labels)
        scored = self._logits(learners, self._validation(validation))
        seconds = time.perf_counter() - began
        for learner, (loss, accuracy), logits in zip(learners, means, scored, strict=True):
            finite = bool(logits.isfinite().all())
            two_classes = finite and logits.shape[1] == 2
            figures = Epoch(
                epoch=epoch + 1,
                train_loss=loss if math.isfinite(loss) else None,
                train_accuracy=accuracy,
                validation_loss=functional.cross_entropy(logits.double(), labels).item() if finite else None,
                validation_accuracy=(logits.argmax(1) == labels).float().mean().item() if finite else None,
                validation_auc=auc(validation.labels, log_odds(logits).numpy()) if two_classes else None,
                seconds=seconds,
                images_per_second=rate,
                data_wait_seconds=waited,
            )
            learner.close_epoch(figures, constant=bool((logits - logits[0]).abs().max() < _CONSTANT_SPREAD))

    def _validation(self, samples: Samples) -> Iterable[Tensor]:
        features = self._features(samples, view=0, exact=False)
        if not self._fixed or 4 * self._shape.numel() * len(samples) > _CACHED_FEATURE_BYTES:
            return features
        if self._validation_features is None:
            self._validation_features = list(features)
        return self._validation_features

    def _features(self, samples: Samples, view: int, exact: bool) -> Iterator[Tensor]:
        self.backbone.eval()
        for pictures in self._feed.scoring(samples, view):
            with torch.no_grad(), self._compute.exact() if exact else self._compute.autocast():
                features = (self.backbone if exact else self.forward)(pictures)
            self._on_batch(self._progress)
            yield features

    @torch.no_grad()
    def _logits(self, learners: Sequence[Learner], batches: Iterable[Tensor]) -> list[Tensor]:
        heads = [each.head.eval() for each in learners]
        mine = [[head(features).cpu() for head in heads] for features in batches]
        everyones = [batch for share in self._team.gather(mine) for batch in share]
        return [torch.cat(parts) for parts in zip(*everyones, strict=True)]
