"""The function that each Ray Train worker runs."""

import faulthandler
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.train
import ray.train.torch
import torch

from mammo_ray.settings import Resources
from mammo_ray.studies.agenda import Trial
from mammo_ray.studies.fit_store import FitStore
from mammo_ray.studies.inputs import Spool
from mammo_ray.studies.plan import Fit
from mammo_ray.training.history import Epoch

DATASET = "pictures"
_POST_SECONDS = 1


@dataclass
class Assignment:
    trial: Trial
    store: FitStore
    resources: Resources
    threads: int
    board: Any
    _posted: float = 0

    def work(self) -> None:
        # Here, so that the trial's own process does not load timm.
        from mammo_ray.studies.execution import Execution
        from mammo_ray.training.team import Team

        device = ray.train.torch.get_device()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.set_num_threads(self.threads)
        context = ray.train.get_context()
        team = Team(context.get_world_rank(), context.get_world_size())
        self._alive(0)
        try:
            wanted = set(self.trial.rows["picture"])
            spool = Spool(self._tables(), wanted, self.trial.fits[0].stage.input.prepared_size)
            hooks = self._alive, _report
            Execution(self.trial, self.store, self.resources, spool, spool.places, device, team, *hooks).run()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _tables(self) -> Iterator[pa.Table]:
        for table in ray.train.get_dataset_shard(DATASET).iter_batches(
            batch_size=None, batch_format="pyarrow"
        ):
            self._alive(0)
            yield table

    def _alive(self, epochs: float) -> None:
        if time.monotonic() - self._posted >= _POST_SECONDS:
            self._posted = time.monotonic()
            # The name lists the trial among the job's tasks in Ray's dashboard.
            self.board.post.options(name=self.trial.label).remote(self.trial.label, epochs)
            # A stalled worker logs where it stands and exits, and Train then starts it again.
            faulthandler.dump_traceback_later(
                60 * self.resources.wait_minutes, exit=True, file=sys.__stderr__ or 2
            )


def _report(epochs: dict[Fit, Epoch]) -> None:
    metrics: dict[str, float] = {}
    for fit, epoch in epochs.items():
        figures = epoch.model_dump(exclude_none=True)
        prefix = f"{fit.label}/" if len(epochs) > 1 else ""
        metrics |= {prefix + name: value for name, value in figures.items()}
        # Ray's dashboard shows a worker's log.
        print(fit.label, *(f"{name}={value:.4g}" for name, value in figures.items()), flush=True)
    ray.train.report(metrics)
