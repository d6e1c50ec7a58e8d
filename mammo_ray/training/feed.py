"""Prepared pixels to batches on the device, in an order that depends only on the seed and the epoch."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.classifier import scoring_view, to_grey
from mammo_ray.settings import Stage
from mammo_ray.training import augment
from mammo_ray.training.device import Compute
from mammo_ray.training.team import Team


class Pixels(Protocol):
    def __getitem__(self, places: np.ndarray, /) -> np.ndarray:
        """Prepared uint16 pictures, one for each place."""


@dataclass(frozen=True)
class Samples:
    """Parallel arrays."""

    places: np.ndarray
    """Where in `Pixels` each lies."""
    keys: np.ndarray
    """What its augmentation is drawn from."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True)
class Batch:
    """One worker's share of a step."""

    pictures: Tensor
    labels: Tensor
    weight: float
    """Of each sample in the step's loss: one over the size of the whole batch, or 0 for a stand-in."""


@dataclass
class Feed:
    pixels: Pixels
    stage: Stage
    seed: int
    backbone: Backbone
    compute: Compute
    team: Team = field(default_factory=Team)
    fixed_copies: bool = False
    """Each sample is one augmented copy, the same in every epoch and when scored."""
    waited: float = 0
    """Seconds spent fetching pixels."""

    def steps(self, count: int, round_: int) -> list[np.ndarray]:
        """The whole batches of one pass, as indices."""
        order = np.random.default_rng([self.seed, round_]).permutation(count)
        size = self.stage.training.batch_size
        # Batch norm needs two samples on each worker, so a shorter last batch joins the one before.
        least = (
            2 * self.team.size
            if self.backbone.has_batch_norm and self.stage.network.updates_batch_norm
            else 1
        )
        return np.split(order, range(size, count - least + 1, size))

    def epoch_steps(self, count: int, epoch: int) -> list[tuple[int, np.ndarray]]:
        """The whole batches of one epoch, each with the number of the pass that it belongs to."""
        per_pass = len(self.steps(count, 0))
        per_epoch = self.stage.training.steps_per_epoch(per_pass)
        first, skipped = divmod(epoch * per_epoch, per_pass)
        steps = ((round_, step) for round_ in itertools.count(first) for step in self.steps(count, round_))
        return list(itertools.islice(steps, skipped, skipped + per_epoch))

    def training(self, samples: Samples, epoch: int) -> Iterator[Batch]:
        for round_, step in self.epoch_steps(len(samples), epoch):
            mine = self.team.share(step)
            # A worker left without samples must still join the exchange of gradients.
            weight, mine = (1 / len(step), mine) if len(mine) else (0.0, step[:1])
            pictures = self._augmented(samples, mine, round_)
            yield Batch(pictures, self.compute.send(samples.labels[mine]), weight)

    def scoring(self, samples: Samples, view: int) -> Iterator[Tensor]:
        """This worker's share of `samples`, in order."""
        mine = self.team.share(np.arange(len(samples)))
        size = self.stage.training.batch_size
        for start in range(0, len(mine), size):
            chosen = mine[start : start + size]
            if self.fixed_copies:
                yield self._augmented(samples, chosen, 0)
            else:
                yield scoring_view(self.backbone, self._grey(samples, chosen), view)

    def _grey(self, samples: Samples, chosen: np.ndarray) -> Tensor:
        began = time.perf_counter()
        pixels = self.compute.send(self.pixels[samples.places[chosen]])
        self.waited += time.perf_counter() - began
        return to_grey(pixels)

    def _augmented(self, samples: Samples, chosen: np.ndarray, round_: int) -> Tensor:
        settings = self.stage.augment
        draws = augment.draw(settings, samples.keys[chosen], self.seed, 0 if self.fixed_copies else round_)
        grey = augment.warp(
            self._grey(samples, chosen), self.compute.send(draws.warps), self.stage.input.shape
        )
        pictures = self.backbone.normalise(grey)
        return augment.tone(pictures, self.compute.send(draws.tones)) if settings.intensity else pictures
