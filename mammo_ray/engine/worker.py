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

from mammo_ray.engine.dashboards import trial_metrics
from mammo_ray.engine.failures import OUT_OF_MEMORY
from mammo_ray.settings import Resources
from mammo_ray.studies.disk_cache import DiskCache
from mammo_ray.studies.fit_store import FitStore
from mammo_ray.studies.plan import Fit
from mammo_ray.studies.state import Trial
from mammo_ray.training.history import Epoch

DATASET = "pictures"
_POST_SECONDS = 1


@dataclass
class Worker:
    name: str
    """Of the Tune trial."""
    trial: Trial
    shared: bool
    store: FitStore
    resources: Resources
    threads: int
    heartbeat: Any
    _posted: float = 0

    def train_fn_per_worker(self) -> None:
        # Here, so that the trial's own process does not load timm.
        from mammo_ray.studies.trial_runner import TrialRunner
        from mammo_ray.training.distributed import DistributedContext

        device = ray.train.torch.get_device()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.set_num_threads(self.threads)
        context = ray.train.get_context()
        distributed = DistributedContext(context.get_world_rank(), context.get_world_size())
        self._alive(0)
        try:
            wanted = set(self.trial.rows["picture"])
            cache = DiskCache(self._tables(wanted), wanted, self.trial.fits[0].stage.input.prepared_shape)
            hooks = self._alive, self._report
            TrialRunner(self.trial, self.store, self.resources, cache, device, distributed, *hooks).run()
        except torch.OutOfMemoryError as error:
            raise MemoryError(f"{OUT_OF_MEMORY}: {' '.join(str(error).split())}") from error
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _tables(self, wanted: set[str]) -> Iterator[pa.Table]:
        for table in ray.train.get_dataset_shard(DATASET).iter_batches(
            batch_size=None, batch_format="pyarrow"
        ):
            self._alive(0)
            if self.trial.stop_epoch and not wanted.issuperset(table["picture"].to_pylist()):
                raise RuntimeError("A search's trial was sent pictures of its test patients.")
            yield table

    def _alive(self, epochs: float) -> None:
        if time.monotonic() - self._posted >= _POST_SECONDS:
            self._posted = time.monotonic()
            # The name lists the trial among the job's tasks in Ray's dashboard.
            self.heartbeat.post.options(name=self.name).remote(self.name, epochs)
            # A stalled worker logs where it stands and exits, and Train then starts it again.
            faulthandler.dump_traceback_later(
                60 * self.resources.wait_minutes, exit=True, file=sys.__stderr__ or 2
            )

    def _report(self, epochs: dict[Fit, Epoch]) -> None:
        for fit, epoch in epochs.items():
            # Ray's dashboard shows a worker's log.
            figures = (f"{name}={value:.4g}" for name, value in epoch.model_dump(exclude_none=True).items())
            print(fit.label, *figures, flush=True)
        # A rung's own epoch pauses the trial, so the trial reports it once this worker has saved it.
        if all(epoch.epoch != self.trial.stop_epoch for epoch in epochs.values()):
            ray.train.report(trial_metrics(epochs, self.shared))
