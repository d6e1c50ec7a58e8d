"""One worker's part in a trial: resume, train, save, score. It needs no Ray."""

import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from mammo_ray.networks.weights import dump_weights
from mammo_ray.settings import Resources
from mammo_ray.storage import checksum_of
from mammo_ray.studies.fit_store import COMPONENTS, Component, FitStore, Rung
from mammo_ray.studies.plan import Fit
from mammo_ray.studies.records import FitRecord
from mammo_ray.studies.state import Trial
from mammo_ray.training.batches import BatchLoader, Examples, Pixels
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.history import Epoch
from mammo_ray.training.learner import Learner
from mammo_ray.training.trainer import Trainer

# Writing more than this every minute would take a noticeable share of the time.
_WEIGHTS_OF_A_LIGHT_CHECKPOINT = 10_000_000


@dataclass
class TrialRunner:
    trial: Trial
    store: FitStore
    resources: Resources
    pixels: Pixels
    device: torch.device
    distributed: DistributedContext
    on_batch: Callable[[float], None] = lambda epochs: None
    on_epoch: Callable[[dict[Fit, Epoch]], None] = lambda epochs: None

    def run(self) -> None:
        self._attempt = uuid.uuid4().hex[:8]
        precision = self.trial.fits[0].stage.training.precision
        self._compute = Compute.choose(self.device, precision, self.resources.compile)
        closed = self._decided(lambda: [self.store.record(fit) is not None for fit in self.trial.fits])
        unfinished = [fit for fit, done in zip(self.trial.fits, closed, strict=True) if not done]
        scored = self._train(unfinished) if unfinished else []
        for fit in self.trial.fits:
            if fit not in scored and not self.trial.stop_epoch:
                self._score_saved(fit)
            elif (
                fit not in unfinished and self.distributed.is_rank_zero and (record := self.store.record(fit))
            ):
                self._save_rung(fit, record.history)

    def _train(self, fits: list[Fit]) -> list[Fit]:
        """Gives the fits that it also scored."""
        trainer = self._trainer(fits[0], self._starting(fits[0], "backbone"))
        learners = {trainer.learner(fit.task(), self._starting(fit, "head")): fit for fit in fits}
        for learner, fit in learners.items():
            if latest := self._decided(lambda fit=fit: self.store.latest_checkpoint(fit)):
                learner.restore(latest.read_bytes())

        rows = self.trial.rows
        train, validation = (self._examples(rows[rows["role"] == role]) for role in ("train", "validation"))
        train = replace(train, sampling_weights=fits[0].task().sampling_weights(train.targets))
        interval = self._checkpoint_seconds(learners)
        saved = time.monotonic()
        for active in trainer.epochs(list(learners), train, validation, self.trial.stop_epoch):
            due = time.monotonic() - saved >= interval
            for learner in active:
                paused = learner.epoch == self.trial.stop_epoch
                if self.distributed.is_rank_zero and (paused or (due and not learner.finished)):
                    self.store.save_checkpoint(
                        learners[learner], self._attempt, learner.epoch, learner.checkpoint()
                    )
                    saved = time.monotonic()
            self.on_epoch({learners[learner]: learner.state.history[-1] for learner in active})

        if self.trial.stop_epoch:
            closing = {learner: fit for learner, fit in learners.items() if learner.finished}
            self._close(closing)
            for learner, fit in learners.items() if self.distributed.is_rank_zero else ():
                self._save_rung(fit, learner.state.history)
            return []
        # Scores must come from the weights that the record names, which may be another attempt's.
        ours = self._close(learners)
        self._score(trainer, {each: fit for each, fit in ours.items() if each.state.outcome != "diverged"})
        return list(ours.values())

    def _checkpoint_seconds(self, learners: Iterable[Learner]) -> float:
        if self.resources.checkpoint_seconds is not None:
            return self.resources.checkpoint_seconds
        return 60 * max(1, sum(each.trained_weights for each in learners) / _WEIGHTS_OF_A_LIGHT_CHECKPOINT)

    def _close(self, learners: dict[Learner, Fit]) -> dict[Learner, Fit]:
        for learner in learners:
            learner.settle()
        first = self._decided(lambda: [self._save(learner, fit) for learner, fit in learners.items()])
        return {learner: fit for (learner, fit), won in zip(learners.items(), first, strict=True) if won}

    def _save(self, learner: Learner, fit: Fit) -> bool:
        state = learner.state
        checksums: dict[str, str] = {}
        for component in COMPONENTS if state.outcome != "diverged" else ():
            file, start = (
                self.store.attempt_weights(fit, self._attempt, component),
                self.store.starting_weights(fit, component),
            )
            if start and component == "backbone" and fit.stage.network.fixed_backbone:
                start.copy_to(file)
                data = start.read_bytes()
            else:
                file.write_bytes(data := dump_weights(getattr(learner, component)))
            checksums[component] = checksum_of(data)
        record = FitRecord(
            attempt=self._attempt,
            outcome=state.outcome,
            history=state.history,
            kept_epoch=state.kept_epoch,
            steps=state.steps,
            device=self._compute.device_name,
            precision=str(self._compute.dtype).removeprefix("torch."),
            workers=self.distributed.world_size,
            checksums=checksums,
        )
        return self.store.close(fit, record)

    def _save_rung(self, fit: Fit, history: list[Epoch]) -> None:
        if stop_epoch := self.trial.stop_epoch:
            history = history[:stop_epoch]
            self.store.save_rung(
                fit, stop_epoch, Rung(validation_auc=history[-1].validation_auc, history=history)
            )

    def _score_saved(self, fit: Fit) -> None:
        record = self.store.record(fit)
        if record and record.outcome != "diverged":
            trainer = self._trainer(fit, self.store.weights(fit, "backbone").read_bytes())
            learner = trainer.learner(fit.task(), self.store.weights(fit, "head").read_bytes())
            self._score(trainer, {learner: fit})

    def _score(self, trainer: Trainer, learners: dict[Learner, Fit]) -> None:
        if learners:
            first = self.trial.fits[0]
            examples = self._examples(first.partition.scored)
            scored = trainer.score(list(learners), examples, first.stage.test_views)
            for fit, outputs in (
                zip(learners.values(), scored, strict=True) if self.distributed.is_rank_zero else ()
            ):
                self.store.save_outputs(fit, examples.keys, outputs.numpy())

    def _trainer(self, fit: Fit, weights: bytes | None) -> Trainer:
        copies, distributed = fit.partition.fixed_copies, self.distributed
        batches = BatchLoader(self.pixels, fit.stage.training, fit.seed, distributed, copies)
        return Trainer(
            fit.task(),
            fit.seed,
            batches,
            self._compute,
            distributed,
            weights,
            fit.plugins,
            copies,
            self.on_batch,
        )

    def _starting(self, fit: Fit, component: Component) -> bytes | None:
        weights = self.store.starting_weights(fit, component)
        return weights.read_bytes() if weights else None

    def _examples(self, rows: pd.DataFrame) -> Examples:
        targets = self.trial.fits[0].partition.targets(rows)
        return Examples(rows["picture"].to_numpy(), rows["key"].to_numpy(), targets)

    def _decided(self, decide: Callable[..., Any]) -> Any:
        """Only rank zero looks at or changes the store, so that all workers take the same path."""
        return self.distributed.broadcast(decide() if self.distributed.is_rank_zero else None)
