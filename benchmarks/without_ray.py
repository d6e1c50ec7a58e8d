"""A study with its trials run in this process, one after another: `python -m benchmarks.without_ray run ...`.

It is the baseline for Ray's cost, and how a GPU machine without Ray can check a study.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch

from mammo_ray.cli import main
from mammo_ray.studies.agenda import Trial
from mammo_ray.studies.execution import Execution
from mammo_ray.studies.inputs import Spool, prepare_shard, source_of
from mammo_ray.studies.run_folder import Launch
from mammo_ray.training.team import Team
from mammo_ray.workflows import run as workflow


@contextmanager
def trials_run_here() -> Iterator[list[Trial]]:
    """Yields a list that gains each trial as it runs."""
    trials = []

    @cache
    def prepared(source):
        return [table for shard in source.shards for table in prepare_shard(*shard, source.settings)]

    def train(checked, agenda):
        launch, resources = Launch.begin(checked.store.run), checked.study.resources
        workflow.stage_weights(checked, agenda)
        device = torch.device("cuda:0" if resources.device == "gpu" else "cpu")
        while ready := agenda.ready():
            trials.append(trial := ready[0])
            source = source_of(trial.fits[0], checked.cohort)
            spool = Spool(prepared(source), set(trial.rows["picture"]), source.settings.prepared_shape)
            Execution(trial, checked.store, resources, spool, spool.places, device, Team()).run()
        return launch, agenda, {}

    with mock.patch.object(workflow, "_train", train):
        yield trials


if __name__ == "__main__":
    with trials_run_here():
        main()
