"""The driver's view of a launch: its progress, a table of the running trials, and a limit on waiting."""

import time
from collections.abc import Iterator

import ray

from mammo_ray.engine.trial_queue import TrialQueue
from mammo_ray.progress import Update
from mammo_ray.studies.plan import Fit

_LOOK_SECONDS = 0.5
_COLUMNS = {
    "train_loss": ("train loss", ".3f"),
    "validation_loss": ("val. loss", ".3f"),
    "validation_accuracy": ("val. acc.", ".3f"),
    "validation_auc": ("val. AUC", ".3f"),
    "images_per_second": ("images/s", ".0f"),
}


def total_work(queue: TrialQueue) -> float:
    return sum(fit.pixels_per_epoch * fit.stage.training.epochs for fit in queue.unfinished.values())


class Monitor:
    def __init__(self, queue: TrialQueue, update: Update) -> None:
        self._queue, self._update = queue, update
        self._total = total_work(queue)
        self._reached: dict[str, float] = {}
        """By `Fit.name`, the most epochs seen, so that neither a pause nor a restart takes progress back."""
        self._posts = 0
        self._looked = self._heard = time.monotonic()
        self.gave_up = False

    def look(self) -> None:
        if time.monotonic() - self._looked < _LOOK_SECONDS or self.gave_up:
            return
        queue = self._queue
        epochs, posts = ray.get(queue.heartbeat.read.remote())
        self._looked = time.monotonic()
        if posts != self._posts:
            self._posts, self._heard = posts, self._looked
        started = {name: trial for name, trial in queue.running.items() if name in epochs}
        for name, trial in started.items():
            for fit in trial.fits:
                reached = min(epochs[name], fit.stage.training.epochs)
                self._reached[fit.name] = max(self._reached.get(fit.name, 0), reached)
        under_way = sum(
            fit.pixels_per_epoch * self._reached.get(name, 0) for name, fit in queue.unfinished.items()
        )
        waiting = f"waiting for a worker with {queue.placement.request}"
        rows = [self._row(name, fit) for name, trial in started.items() for fit in trial.fits]
        table = [["fit", "epoch", *(heading for heading, _ in _COLUMNS.values())], *rows] if rows else []
        self._update(self._total - total_work(queue) + under_way, "" if started else waiting, table)

        # Twice the limit once a worker has started, so that its own deadline and restart come first.
        minutes = queue.state.plan.study.resources.wait_minutes
        if self._looked - self._heard > 60 * minutes * (2 if started else 1):
            queue.give_up(f"gave up after {minutes:g} minutes {waiting}")
            self.gave_up = True

    def _row(self, trial: str, fit: Fit) -> list[str]:
        epoch = f"{self._reached[fit.name]:.1f}/{fit.stage.training.epochs}"
        return [fit.label, epoch, *self._figures(trial, fit)]

    def _figures(self, trial: str, fit: Fit) -> Iterator[str]:
        latest = self._queue.figures.get(trial, {})
        for name, (_, style) in _COLUMNS.items():
            value = latest.get(f"{fit.label}/{name}", latest.get(name))
            yield "-" if value is None else format(value, style)
