"""The function that each Tune trial runs: one TorchTrainer."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray.data
import ray.train
import ray.tune
from ray.train import FailureConfig, RunConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from mammo_ray.engine import ray_internals
from mammo_ray.engine.dashboards import trial_metrics
from mammo_ray.engine.failures import OUT_OF_MEMORY, StopWhenHopeless, cause_of
from mammo_ray.engine.heartbeat import Assignment
from mammo_ray.engine.pipelines import only_pictures
from mammo_ray.engine.placement import Placement
from mammo_ray.engine.rendezvous import FileRendezvous
from mammo_ray.engine.worker import DATASET, Worker
from mammo_ray.settings import Resources
from mammo_ray.storage import Location
from mammo_ray.studies.fit_store import FitStore
from mammo_ray.studies.plan import Fit
from mammo_ray.studies.state import Trial

AT_RUNG = "at_rung"
# More than one CPU thread can train on in a second, with any but a toy network.
_PIXELS_OF_A_SECOND = 3_000_000
_RESTART_PAUSE_SECONDS = 3
_POLL_VARIABLE = "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"
_USERS_POLL = os.environ.get(_POLL_VARIABLE)


@dataclass(frozen=True)
class Shared:
    """What every trial of a launch is given."""

    fits: Mapping[str, Fit]
    datasets: Mapping[str, ray.data.Dataset]
    """Both by `Fit.key`."""
    store: FitStore
    resources: Resources
    placement: Placement
    embedded: bool
    logs: Location
    heartbeat: Any


class FitFailedError(Exception):
    """Marks the trial as an error in Tune."""


def run_trial(config: dict[str, Any], shared: Shared) -> None:
    name = config["trial"]
    assignment: Assignment = ray.get(shared.heartbeat.assignment.remote(name))
    trial = Trial(tuple(shared.fits[key] for key in assignment.fits), assignment.stop_epoch)
    try:
        _trainer(name, trial, assignment, shared).fit()
    except ray.train.TrainingFailedError as error:
        reason = _reason(error, shared.resources)
        ray.get(shared.heartbeat.fail.remote(name, reason))
        raise FitFailedError(reason) from error
    if trial.stop_epoch:
        rungs = {fit: shared.store.rung(fit, trial.stop_epoch) for fit in trial.fits}
        epochs = {fit: rung.history[-1] for fit, rung in rungs.items() if rung}
        # The scheduler pauses the trial on this result.
        ray.tune.report(trial_metrics(epochs, assignment.shared) | {AT_RUNG: True})


def _trainer(name: str, trial: Trial, assignment: Assignment, shared: Shared) -> TorchTrainer:
    resources, placement = shared.resources, shared.placement.of(trial)
    os.environ[_POLL_VARIABLE] = _USERS_POLL or str(_poll_seconds(trial, placement))
    # Left to itself, torch offers only NCCL on a machine with a card, also to workers on its CPUs.
    backend = "nccl" if placement.gpu else "gloo"
    one_machine = shared.embedded or resources.workers == 1
    meeting: Any = FileRendezvous(backend) if one_machine else TorchConfig(backend)
    callbacks: list[Any] = [TuneReportCallback(), StopWhenHopeless()]
    # Train counts each minute without a machine as a controller failure. The monitor limits that wait.
    failures = FailureConfig(max_failures=resources.retries, controller_failure_limit=-1)  # type: ignore[call-arg]
    dataset = shared.datasets[trial.fits[0].key]
    return (ray_internals.trainer_without_cleaner() if shared.embedded else TorchTrainer)(
        Worker(
            name, trial, assignment.shared, shared.store, resources, placement.threads, shared.heartbeat
        ).train_fn_per_worker,
        torch_config=meeting,
        scaling_config=ray.train.ScalingConfig(
            num_workers=resources.workers, use_gpu=placement.gpu, resources_per_worker=placement.per_worker
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            # Never reused: Train would resume by name, without noticing changed settings or a second launch.
            name=f"{name}-{uuid.uuid4().hex[:4]}",
            storage_path=(shared.logs / "train").path,
            storage_filesystem=shared.logs.arrow_filesystem(),
            failure_config=failures,
            callbacks=[*callbacks, ray_internals.pause_before_restart(_RESTART_PAUSE_SECONDS)],
        ),
        datasets={DATASET: only_pictures(dataset, trial.rows["picture"]) if trial.stop_epoch else dataset},
        # Train's own split drops rows and depends on timing. Workers take their shares by seed and epoch.
        dataset_config=ray.train.DataConfig(datasets_to_split=[]),
    )


def _poll_seconds(trial: Trial, placement: Placement) -> float:
    """Train collects one epoch's report at each poll, so short epochs need many polls; but polls cost CPU."""
    pixels_per_thread = trial.fits[0].pixels_per_epoch / placement.threads
    return 1 if not placement.gpu and pixels_per_thread > _PIXELS_OF_A_SECOND else 0.2


def _reason(error: Exception, resources: Resources) -> str:
    if OUT_OF_MEMORY in str(error):
        remedy = "Lower training.batch_size or input.size, raise resources.workers, or use a larger card"
        if resources.fits_per_gpu > 1:
            remedy = "Lower resources.fits_per_gpu"
        return f"{OUT_OF_MEMORY}, so it was not retried. {remedy}."
    # This is how the message of `StopWhenHopeless` arrives.
    if stopped := str(getattr(error, "controller_failure", "")):
        return stopped.splitlines()[0]
    first = next(iter(getattr(error, "worker_failures", {}).values()), error)
    if ray_internals.is_lost_worker(first):
        return f"its worker was killed, lost its node, or made no step for {resources.wait_minutes:g} minutes"
    return cause_of(first)
