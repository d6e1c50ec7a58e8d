"""Which trials run, wait, are paused or have failed during one launch."""

from collections import Counter
from typing import Any

import ray

from mammo_ray.engine.heartbeat import Assignment
from mammo_ray.engine.placement import Placement
from mammo_ray.studies.state import StudyState, Trial


class TrialQueue:
    """Trials are known by their names in Tune. A search's candidate keeps its name from one rung to the next."""

    def __init__(self, state: StudyState, placement: Placement, heartbeat: Any) -> None:
        self.state, self.placement, self.heartbeat = state, placement, heartbeat
        self.running: dict[str, Trial] = {}
        self.failures: dict[str, str] = {}
        """The reason, by `Fit.name`."""
        self.figures: dict[str, dict[str, Any]] = {}
        """Each trial's latest result."""
        self._paused: dict[str, str] = {}
        """By `Fit.name`, the trial in which the fit will go on."""
        self._waiting: list[Trial] = []
        self._shared: set[str] = set()
        self._labels: Counter[str] = Counter()
        self._losses: Counter[str] = Counter()
        self._refresh()

    @property
    def idle(self) -> bool:
        return not (self.running or self._waiting)

    def start_next(self, resuming: bool) -> str | None:
        """The next trial's name, if there is room for it and it is a paused one or a new one, as asked."""
        wanted = sum(map(self.placement.slots, [*self.running.values(), *self._waiting[:1]]))
        if not self._waiting or wanted > self.placement.concurrent:
            return None
        name = self._paused.get(self._waiting[0].fits[0].name)
        if resuming != (name is not None):
            return None
        trial = self._waiting.pop(0)
        name = name or self._new_name(trial)
        self.running[name] = trial
        assignment = Assignment(tuple(fit.key for fit in trial.fits), trial.stop_epoch, name in self._shared)
        ray.get(self.heartbeat.assign.remote(name, assignment))
        return name

    def pause(self, name: str) -> None:
        self._paused |= {fit.name: name for fit in self.running.pop(name).fits}
        self._refresh()

    def is_needed(self, name: str) -> bool:
        """False for a paused trial whose candidates have all lost, or wait for one that failed."""
        fits = (fit for fit, trial in self._paused.items() if trial == name)
        return not self.idle and any(fit in self.unfinished for fit in fits)

    def end(self, name: str) -> None:
        self._paused = {fit: trial for fit, trial in self._paused.items() if trial != name}
        if not (trial := self.running.pop(name, None)):
            return
        reason = ray.get(self.heartbeat.failure.remote(name))
        for fit in trial.fits:
            if not (self.state.rung(fit, trial.stop_epoch) if trial.stop_epoch else self.state.done(fit)):
                # Without a reason the trial's own process died, which Train's retries cannot cover.
                self._losses[fit.name] += 1
                if reason or self._losses[fit.name] > self.state.plan.study.resources.retries:
                    self.failures[fit.name] = reason or "its trial was lost"
        self._refresh()

    def give_up(self, reason: str) -> None:
        for trial in (*self.running.values(), *self._waiting):
            self.failures |= dict.fromkeys((fit.name for fit in trial.fits), reason)
        self.running, self._waiting = {}, []

    def _new_name(self, trial: Trial) -> str:
        self._labels[trial.label] += 1
        count = self._labels[trial.label]
        name = trial.label if count == 1 else f"{trial.label}-{count}"
        if len(trial.fits) > 1:
            self._shared.add(name)
        return name

    def _refresh(self) -> None:
        busy = [fit.name for trial in self.running.values() for fit in trial.fits]
        self._waiting = self.state.ready([*busy, *self.failures], self._paused)
        self.unfinished = {fit.name: fit for fit in self.state.unfinished()}
