"""A study with its trials run in this process, one after another: `python -m benchmarks.without_ray run ...`.

It is the baseline for Ray's cost, and how a GPU machine without Ray can check a study.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from mammo_ray.cli import main
from mammo_ray.studies.disk_cache import DiskCache
from mammo_ray.studies.preparation import preparation_of
from mammo_ray.studies.run_folder import Launch
from mammo_ray.studies.state import Trial
from mammo_ray.studies.trial_runner import TrialRunner
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.workflows import run as workflow


@contextmanager
def trials_run_here() -> Iterator[list[Trial]]:
    """Yields a list that gains each trial as it runs."""
    trials = []

    @cache
    def prepared(preparation):
        return [table for shard in range(len(preparation.shards)) for table in preparation.tables(shard)]

    def train(checked, state):
        launch, resources = Launch.begin(checked.store.run), checked.study.resources
        workflow.stage_weights(checked, state)
        device = torch.device("cuda:0" if resources.device == "gpu" else "cpu")
        while ready := state.ready():
            trials.append(trial := ready[0])
            preparation = preparation_of(trial.fits[0], checked.cohort)
            pixels = DiskCache(
                prepared(preparation), set(trial.rows["picture"]), preparation.settings.prepared_shape
            )
            TrialRunner(trial, checked.store, resources, pixels, device, DistributedContext()).run()
        return launch, state, {}

    with mock.patch.object(workflow, "_train", train):
        yield trials


if __name__ == "__main__":
    with trials_run_here():
        main()
