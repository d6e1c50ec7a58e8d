"""Run a study: check, plan, train what is missing, publish."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mammo_ray.errors import IncompleteRunError, UserError
from mammo_ray.evaluation.results import check_evaluation
from mammo_ray.inference.starting import StartingModel
from mammo_ray.process import environment
from mammo_ray.settings import Study
from mammo_ray.storage import Location, LocationLike
from mammo_ray.studies.checkpoints import UNKNOWN_PATIENTS, PretrainedWeights
from mammo_ray.studies.cohort import Cohort
from mammo_ray.studies.fit_store import FitStore
from mammo_ray.studies.loading import load_study
from mammo_ray.studies.plan import Fit, Plan, plan_study
from mammo_ray.studies.run_folder import Launch, require_run_folder
from mammo_ray.studies.schedules import short_schedules
from mammo_ray.studies.state import StudyState, sharing_key
from mammo_ray.workflows.finished_run import PlannedFit, Run


@dataclass(frozen=True)
class Checked:
    """A study whose settings, data and splits have passed every check that needs no Ray."""

    cohort: Cohort
    store: FitStore
    start: StartingModel | None

    @property
    def study(self) -> Study:
        return self.cohort.study

    def state(self, gpu: bool) -> StudyState:
        initial_weights_of = (self.start or PretrainedWeights(self.cohort.plugins)).initial
        return StudyState(
            plan_study(self.study, self.cohort, initial_weights_of, statistics_per_worker=not gpu), self.store
        )


@environment()
def run(
    study: LocationLike,
    data: Mapping[str, LocationLike | Sequence[LocationLike]] | None = None,
    out: LocationLike = "runs/study",
    set: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Run:
    """Run a preset or a study file. Calling it again continues, and repeats no finished fit.

    Args:
        study: A preset's name or a YAML file.
        data: Datasets by the names that the study uses, such as `mammograms`. A list mixes several.
        out: The run's folder, local or in a bucket.
        set: Changes by dotted key, as `--set` gives them.
        dry_run: Only check the study and list its `fits`.

    Returns:
        The run, as `open_run` gives it.

    Raises:
        UserError: Before training starts, for a mistake in the study or its data.
        IncompleteRunError: After writing what did finish.

    Example:
        >>> run = mammo_ray.run("recommended", {"mammograms": "cbis"}, "runs/first", set={"max_folds": 1})
        >>> run.summary["auc"]
    """
    began = time.monotonic()
    checked = check(study, data or {}, Location.of(out), set or {})
    state = checked.state(gpu=checked.study.resources.device == "gpu")
    if not dry_run:
        for fit in state.plan.fits.values():
            _discard_damaged(fit, checked.store)
    fits = _listed(state)
    for warning in short_schedules(state.unfinished()):
        print(f"Warning: {warning}", file=sys.stderr)
    if dry_run:
        from mammo_ray.studies.pretrained import check_networks

        check_networks(state.plan.fits.values())
        return Run(checked.store.run, {}, fits)

    from mammo_ray.workflows.publishing import publish

    if state.ready():
        launch, state, failures = _train(checked, state)
    else:
        launch, failures = Launch.begin(checked.store.run), {}
    results, missing = publish(checked.cohort, state, launch, checked.start, failures, began)
    if missing:
        raise IncompleteRunError(
            "Some fits did not finish:\n  " + "\n  ".join(missing) + f"\nThe rest is in {launch.run}, "
            f"and Ray's log in {launch.folder / 'ray.log'}. The same command completes the run."
        )
    return Run(launch.run, results, fits)


def check(
    study: LocationLike,
    data: Mapping[str, LocationLike | Sequence[LocationLike]],
    out: Location,
    changes: Mapping[str, Any],
) -> Checked:
    settings = load_study(str(study), changes)
    # Absolute, so that the saved study.yaml runs from any folder.
    given_data = {
        name: [given] if isinstance(given, str | os.PathLike | Location) else given
        for name, given in data.items()
    }
    absolute = {
        name: tuple(Location.of(each).uri for each in given)
        for name, given in (settings.data | given_data).items()
    }
    start_from = settings.start_from and Location.of(settings.start_from).uri
    settings = settings.model_copy(update={"data": absolute, "start_from": start_from})

    require_run_folder(out)
    if start_from and start_from.startswith(f"{out}/"):
        raise UserError(f"start_from lies in {out}, whose models this run would replace. Give another --out.")
    cohort = Cohort(settings)
    unused = {"split.folds", "split.repeats"} & changes.keys()
    if unused and (settings.split.method, cohort.study.split.method) == ("auto", "column"):
        raise UserError(
            f"{min(unused)} has no effect, because the data's `split` column is followed. Leave it out, or "
            "--set split.method=kfold to cross-validate over all patients."
        )
    check_evaluation(settings.evaluation, cohort.samples, cohort.label_from)
    start = StartingModel(Location.of(start_from)) if start_from else None
    if start:
        start.require_unseen(cohort)
    supplied = any(arm.stages[0].network.weights for arm in settings.arms.values())
    if start.record.supplied_weights if start else supplied:
        cohort.notes.append(UNKNOWN_PATIENTS)
    return Checked(cohort, FitStore(out), start)


def stage_weights(checked: Checked, state: StudyState) -> None:
    from mammo_ray.studies.pretrained import check_networks, fetch_pretrained

    fits = [fit for fit in state.plan.fits.values() if not state.record(fit)]
    check_networks(fits)
    for plugin in checked.cohort.plugins:
        for path, source in plugin.files:
            (checked.store.run / f"plugins/{plugin.digest}/{path}").write_bytes(source)
    if checked.start:
        checked.start.copy_weights(checked.store)
    else:
        fetch_pretrained(fits, checked.store)


def _train(checked: Checked, state: StudyState) -> tuple[Launch, StudyState, dict[str, str]]:
    from mammo_ray.engine.placement import choose_placement, wants_gpu, without_idle_cores
    from mammo_ray.engine.preflight import try_one_worker, without_unusable_cards
    from mammo_ray.engine.scheduler import train_all
    from mammo_ray.engine.session import on_cluster, ray_session
    from mammo_ray.engine.trackers import trackers
    from mammo_ray.studies.disk_cache import require_room
    from mammo_ray.studies.preparation import preparation_of

    resources, out = checked.study.resources, checked.store.run
    # First, because it is what marks the folder as a run.
    launch = Launch.begin(out)
    stage_weights(checked, state)
    callbacks = trackers(checked.study)
    shared = [out, *(data.location for data in checked.cohort.datasets.values())]
    with ray_session(shared, launch.folder / "ray.log", resources.dashboard) as capacity:
        on_this_machine = not on_cluster() and len(capacity.machines) == 1
        if on_this_machine:
            capacity = without_unusable_cards(capacity, resources)
        if resources.workers > 1:
            state = checked.state(gpu=wants_gpu(resources, capacity))
            for fit in state.plan.fits.values():
                _discard_damaged(fit, checked.store)
        placement = without_idle_cores(
            choose_placement(resources, capacity, _width(state.plan)), state.plan, capacity
        )
        pending = {key: fit for key, fit in state.plan.fits.items() if not state.done(fit)}
        done = len(state.plan.fits) - len(pending)
        print(f"{len(pending)} fits to train, {done} finished; {placement}.", file=sys.stderr)
        if checked.study.split.method == "column":
            print("One fold, from the data's `split` column; split.method=kfold gives more.", file=sys.stderr)
        if on_this_machine:
            for fit in pending.values():
                at_once = min(placement.concurrent, len(pending)) * resources.workers
                require_room(at_once * len(fit.partition.rows), fit.stage.input.prepared_shape)
        else:
            try_one_worker(placement, launch.folder, resources.wait_minutes)
        preparations = {key: preparation_of(fit, checked.cohort) for key, fit in pending.items()}
        return launch, state, train_all(state, preparations, capacity, placement, launch.folder, callbacks)


def _discard_damaged(fit: Fit, store: FitStore) -> None:
    for file in store.discard_damaged(fit):
        print(f"{file} is missing or damaged, so it will be made again.", file=sys.stderr)


def _width(plan: Plan) -> int:
    return len({sharing_key(fit) for member in plan.members for fit in member.candidates})


def _listed(state: StudyState) -> list[PlannedFit]:
    return [
        PlannedFit(
            label=fit.label,
            name=fit.name,
            after=fit.parent.label if fit.parent else None,
            samples=fit.images_per_epoch,
            epochs=fit.stage.training.epochs,
            finished=state.done(fit),
            steps=fit.steps,
        )
        for fit in state.plan.fits.values()
    ]
