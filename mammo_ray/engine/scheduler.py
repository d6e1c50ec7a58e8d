"""Ray Tune starts each trial when the fits before it have ended, and pauses a search's candidates at its rungs."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import ray.tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from mammo_ray.engine.capacity import Capacity, on_this_node
from mammo_ray.engine.dashboards import trial_config
from mammo_ray.engine.heartbeat import Heartbeat
from mammo_ray.engine.monitor import Monitor, total_work
from mammo_ray.engine.pipelines import prepared_datasets
from mammo_ray.engine.placement import Placement
from mammo_ray.engine.ray_internals import HEAD_RESOURCE
from mammo_ray.engine.trial import AT_RUNG, Shared, run_trial
from mammo_ray.engine.trial_queue import TrialQueue
from mammo_ray.progress import progress_bar
from mammo_ray.storage import Location
from mammo_ray.studies.preparation import Preparation
from mammo_ray.studies.state import StudyState

# Trials reserve no CPU, which their own workers may need, and stay on the head, which is not pre-empted.
_ON_THE_HEAD = {"CPU": 0, HEAD_RESOURCE: 0.001}
_TENSORBOARD_UPLOAD_SECONDS = 60


def train_all(
    state: StudyState,
    preparations: Mapping[str, Preparation],
    capacity: Capacity,
    placement: Placement,
    logs: Location,
    trackers: Sequence[ray.tune.Callback],
) -> dict[str, str]:
    """Run all that is unfinished. `sources` is by `Fit.key`. Gives the reason for each fit that failed."""
    heartbeat = Heartbeat.options(label_selector=on_this_node()).remote()  # type: ignore[attr-defined]
    queue = TrialQueue(state, placement, heartbeat)
    if queue.idle:
        return {}
    fits, resources = state.plan.fits, state.plan.study.resources
    counts = {each: fits[key].partition.rows["picture"].nunique() for key, each in preparations.items()}
    prepared = prepared_datasets(counts, capacity)
    datasets = {key: prepared[preparation] for key, preparation in preparations.items()}
    shared = Shared(fits, datasets, state.store, resources, placement, capacity.embedded, logs, heartbeat)

    with progress_bar("Training", total_work(queue)) as update, contextlib.redirect_stdout(io.StringIO()):
        ray.tune.Tuner(
            ray.tune.with_resources(ray.tune.with_parameters(run_trial, shared=shared), _ON_THE_HEAD),
            tune_config=ray.tune.TuneConfig(
                search_alg=_Searcher(queue),
                scheduler=_Scheduler(queue),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_name,
                trial_dirname_creator=_name,
            ),
            run_config=ray.tune.RunConfig(
                name="tune",
                storage_path=logs.path,
                storage_filesystem=logs.arrow_filesystem(),
                sync_config=ray.tune.SyncConfig(sync_period=_TENSORBOARD_UPLOAD_SECONDS),
                stop=_Stopper(Monitor(queue, update)),
                callbacks=list(trackers),
                verbose=0,
            ),
        ).fit()
    return queue.failures


def _name(trial: TuneTrial) -> str:
    return trial.config["trial"]


class _DriverOnly:
    """Tune stores its helpers to restore them later. A launch starts from the fits' records instead."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def save(self, checkpoint_path: str) -> None:
        """There is nothing to keep."""


class _Searcher(_DriverOnly, Searcher):
    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self._queue = queue
        self._names: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if name := self._queue.start_next(resuming=False):
            self._names[trial_id] = name
            return trial_config(name, self._queue.running[name].fits)
        return Searcher.FINISHED if self._queue.idle else None

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        self._queue.end(self._names[trial_id])


class _Scheduler(_DriverOnly, FIFOScheduler):
    """A paused candidate goes on in the same Tune trial, so every dashboard shows it as one curve."""

    def __init__(self, queue: TrialQueue) -> None:
        super().__init__()
        self._queue = queue

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        self._queue.figures[_name(trial)] = result
        if not result.get(AT_RUNG):
            return self.CONTINUE
        tune_controller.pause_trial(trial, should_checkpoint=False)
        self._queue.pause(_name(trial))
        return self.NOOP

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        paused = {_name(each): each for each in tune_controller.get_trials() if each.status == each.PAUSED}
        for name, trial in paused.items():
            if not self._queue.is_needed(name):
                tune_controller.stop_trial(trial)
        # Tune starts new trials without being told to.
        return paused[resumed] if (resumed := self._queue.start_next(resuming=True)) else None


class _Stopper(_DriverOnly, ray.tune.Stopper):
    """Tune asks this between its steps, which gives the monitor its turn."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        self._monitor.look()
        return self._monitor.gave_up
