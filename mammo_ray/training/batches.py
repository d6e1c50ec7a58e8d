"""A worker's batches, in an order that depends only on the seed and the epoch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mammo_ray.settings import Training
from mammo_ray.tasks.task import Targets
from mammo_ray.training.distributed import DistributedContext


@dataclass(frozen=True)
class Examples:
    """Parallel arrays."""

    pictures: np.ndarray
    """What the batch source calls each one's pixels."""
    keys: np.ndarray
    """What its augmentation is drawn from."""
    targets: Targets
    sampling_weights: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.pictures)


@dataclass(frozen=True)
class Batch:
    """What one worker passes through the network at once."""

    pixels: np.ndarray
    """uint16, batch by rows by columns."""
    targets: Targets
    generators: list[np.random.Generator]
    """One for each sample's augmentation."""
    weight: float = 0
    """Of each sample in the step's loss: one over the size of the whole step, or 0 for a stand-in."""


class BatchSource(Protocol):
    """`least` is the fewest samples that a batch may hold, summed over the workers."""

    def steps_per_epoch(self, examples: Examples, least: int) -> int:
        """The same for every worker and epoch."""

    def training(self, examples: Examples, epoch: int, least: int) -> Iterator[list[Batch]]:
        """For each optimiser step, this worker's share of each batch whose gradients are accumulated."""

    def scoring(self, examples: Examples, size: int) -> Iterator[Batch]:
        """This worker's share, without targets. Joined in rank order, the shares are every example once, in order."""


class Pixels(Protocol):
    def __getitem__(self, pictures: np.ndarray, /) -> np.ndarray:
        """Prepared uint16 pixels for each picture."""


@dataclass(frozen=True)
class BatchLoader:
    """The batch source for pixels that can be read in any order."""

    pixels: Pixels
    settings: Training
    seed: int
    distributed: DistributedContext = field(default_factory=DistributedContext)
    fixed_copies: bool = False
    """Each example is one augmented copy, the same in every epoch."""

    def steps_per_epoch(self, examples: Examples, least: int) -> int:
        return self.settings.steps_per_epoch(len(self._steps(examples, 0, least)))

    def training(self, examples: Examples, epoch: int, least: int) -> Iterator[list[Batch]]:
        per_epoch = self.steps_per_epoch(examples, least)
        first, skipped = divmod(epoch * per_epoch, len(self._steps(examples, 0, least)))
        steps = (
            (number, step)
            for number in itertools.count(first)
            for step in self._steps(examples, number, least)
        )
        for number, step in itertools.islice(steps, skipped, skipped + per_epoch):
            batches = []
            for whole in _divided(step, self.settings.batch_size, least):
                mine = self.distributed.share(whole)
                # A worker left without samples must still join the exchange of gradients.
                weight, mine = (1 / len(step), mine) if len(mine) else (0.0, whole[:1])
                targets = {name: values[mine[:, 0]] for name, values in examples.targets.items()}
                batches.append(
                    self._batch(examples, mine, 0 if self.fixed_copies else number, targets, weight)
                )
            yield batches

    def scoring(self, examples: Examples, size: int) -> Iterator[Batch]:
        mine = self.distributed.share(np.arange(len(examples))[:, None] * (1, 0))
        for start in range(0, len(mine), size):
            yield self._batch(examples, mine[start : start + size], 0, {}, 0)

    def _steps(self, examples: Examples, number: int, least: int) -> list[np.ndarray]:
        """The steps of one pass. Each row is an example's index, and how often the pass has drawn it already."""
        generator = np.random.default_rng([self.seed, number])
        order = generator.permutation(len(examples))
        draws = np.column_stack([order, np.zeros_like(order)])
        if examples.sampling_weights is not None:
            # Systematic resampling: each example comes its expected number of times, rounded up or down.
            expected = (
                np.cumsum(examples.sampling_weights[order]) * len(order) / examples.sampling_weights.sum()
            )
            hits = np.searchsorted(expected[:-1], np.arange(len(order)) + generator.random())
            repeats = np.arange(len(hits)) - np.searchsorted(hits, hits)
            draws = generator.permutation(np.column_stack([order[hits], repeats]))
        return _divided(draws, self.settings.step_size, least)

    def _batch(
        self, examples: Examples, draws: np.ndarray, number: int, targets: Targets, weight: float
    ) -> Batch:
        indices, repeats = draws.T
        keys = examples.keys[indices] + (0 if self.fixed_copies else repeats)
        generators = [np.random.default_rng([self.seed, number, key]) for key in keys.tolist()]
        return Batch(self.pixels[examples.pictures[indices]], targets, generators, weight)


def _divided(draws: np.ndarray, size: int, least: int) -> list[np.ndarray]:
    """A last part shorter than `least` joins the one before."""
    return np.split(draws, range(size, len(draws) - least + 1, size))
