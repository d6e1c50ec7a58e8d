"""One worker's part in a trial: resume, train, save, score. It needs no Ray."""

import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from mammo_ray.networks.classifier import dump_weights, load_weights
from mammo_ray.settings import Resources
from mammo_ray.storage import checksum_of
from mammo_ray.studies.agenda import Trial
from mammo_ray.studies.fit_store import PARTS, Cut, FitStore, Part
from mammo_ray.studies.plan import Fit
from mammo_ray.studies.records import FitRecord
from mammo_ray.training.device import Compute
from mammo_ray.training.feed import Pixels, Samples
from mammo_ray.training.history import Epoch
from mammo_ray.training.learner import Learner
from mammo_ray.training.loop import Loop
from mammo_ray.training.team import Team

# Writing more than this every minute would take a noticeable share of the time.
_WEIGHTS_OF_A_LIGHT_CHECKPOINT = 10_000_000


@dataclass
class Execution:
    trial: Trial
    store: FitStore
    resources: Resources
    pixels: Pixels
    places: Mapping[str, int]
    """Where in `pixels` each picture lies."""
    device: torch.device
    team: Team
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
            if fit not in scored and not self.trial.until:
                self._score_saved(fit)
            elif fit not in unfinished and self.team.leads and (record := self.store.record(fit)):
                self._save_cut(fit, record.history)

    def _train(self, fits: list[Fit]) -> list[Fit]:
        """Gives the fits that it also scored."""
        loop = self._loop(fits[0], self._starting(fits[0], "backbone"))
        learners = {
            loop.learner(fit.stage, fit.partition.classes, self._starting(fit, "head")): fit for fit in fits
        }
        for learner, fit in learners.items():
            if latest := self._decided(lambda fit=fit: self.store.latest_checkpoint(fit)):
                learner.restore(latest.read_bytes())

        rows = self.trial.rows
        train, validation = (self._samples(rows[rows["role"] == role]) for role in ("train", "validation"))
        interval = self._checkpoint_seconds(learners)
        saved = time.monotonic()
        for active in loop.epochs(list(learners), train, validation, self.trial.until):
            due = time.monotonic() - saved >= interval
            for learner in active:
                paused = learner.epoch == self.trial.until
                if self.team.leads and (paused or (due and not learner.finished)):
                    self.store.save_checkpoint(
                        learners[learner], self._attempt, learner.epoch, learner.checkpoint()
                    )
                    saved = time.monotonic()
            self.on_epoch({learners[learner]: learner.standing.history[-1] for learner in active})

        if self.trial.until:
            closing = {learner: fit for learner, fit in learners.items() if learner.finished}
            self._close(closing)
            for learner, fit in learners.items() if self.team.leads else ():
                self._save_cut(fit, learner.standing.history)
            return []
        # Scores must come from the weights that the record names, which may be another attempt's.
        ours = self._close(learners)
        self._score(loop, {each: fit for each, fit in ours.items() if each.standing.outcome != "diverged"})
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
        standing = learner.standing
        checksums: dict[str, str] = {}
        for part in PARTS if standing.outcome != "diverged" else ():
            file, start = (
                self.store.attempt_weights(fit, self._attempt, part),
                self.store.starting_weights(fit, part),
            )
            if start and part == "backbone" and fit.stage.network.fixed_backbone:
                start.copy_to(file)
                data = start.read_bytes()
            else:
                file.write_bytes(data := dump_weights(getattr(learner, part)))
            checksums[part] = checksum_of(data)
        record = FitRecord(
            attempt=self._attempt,
            outcome=standing.outcome,
            history=standing.history,
            kept_epoch=standing.kept_epoch,
            steps=standing.steps,
            device=self._compute.device_name,
            precision=str(self._compute.dtype).removeprefix("torch."),
            workers=self.team.size,
            checksums=checksums,
        )
        return self.store.close(fit, record)

    def _save_cut(self, fit: Fit, history: list[Epoch]) -> None:
        if until := self.trial.until:
            history = history[:until]
            self.store.save_cut(fit, until, Cut(validation_auc=history[-1].validation_auc, history=history))

    def _score_saved(self, fit: Fit) -> None:
        record = self.store.record(fit)
        if record and record.outcome != "diverged":
            loop = self._loop(fit, self.store.weights(fit, "backbone").read_bytes())
            learner = loop.learner(fit.stage, fit.partition.classes)
            load_weights(learner.head, self.store.weights(fit, "head").read_bytes())
            self._score(loop, {learner: fit})

    def _score(self, loop: Loop, learners: dict[Learner, Fit]) -> None:
        if learners:
            first = self.trial.fits[0]
            samples = self._samples(first.partition.scored)
            scored = loop.score(list(learners), samples, first.stage.test_views)
            for fit, logits in zip(learners.values(), scored, strict=True) if self.team.leads else ():
                self.store.save_logits(fit, samples.keys, logits.numpy())

    def _loop(self, fit: Fit, weights: bytes | None) -> Loop:
        copies = fit.partition.fixed_copies
        return Loop(
            fit.stage, fit.seed, self.pixels, self._compute, self.team, weights, copies, self.on_batch
        )

    def _starting(self, fit: Fit, part: Part) -> bytes | None:
        weights = self.store.starting_weights(fit, part)
        return weights.read_bytes() if weights else None

    def _samples(self, rows: pd.DataFrame) -> Samples:
        places = np.array([self.places[picture] for picture in rows["picture"]])
        return Samples(places, rows["key"].to_numpy(), rows["label"].to_numpy(np.int64))

    def _decided(self, decide: Callable[..., Any]) -> Any:
        """Only the leader looks at or changes the store, so that all workers take the same path."""
        return self.team.leaders(decide() if self.team.leads else None)
