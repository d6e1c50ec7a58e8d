"""What can be trained next, worked out from the stored records alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mammo_ray.storage import Location
from mammo_ray.studies.fit_store import Component, FitStore, Rung
from mammo_ray.studies.plan import Fit, Member, Plan
from mammo_ray.studies.records import FitRecord

# Each head with its optimiser can take 400 MB.
_MOST_FITS_IN_A_TRIAL = 8


@dataclass(frozen=True)
class Trial:
    """One fit, or several that share their batches and a fixed backbone."""

    fits: tuple[Fit, ...]
    stop_epoch: int | None = None
    """A search's next rung."""

    @property
    def rows(self) -> pd.DataFrame:
        """All that it may read. While a search is choosing, that leaves out every test patient."""
        partition = self.fits[0].partition
        return partition.learning if self.stop_epoch else partition.rows

    @property
    def label(self) -> str:
        arms = "+".join(dict.fromkeys(fit.arm for fit in self.fits))
        return f"{arms}-{self.fits[0].position}"


class StudyState:
    def __init__(self, plan: Plan, store: FitStore) -> None:
        self.plan, self.store = plan, store
        self._records: dict[str, FitRecord] = {}
        self._rungs: dict[tuple[str, int], Rung] = {}
        self._done: set[str] = set()

    def record(self, fit: Fit) -> FitRecord | None:
        if fit.name not in self._records and (record := self.store.record(fit)):
            self._records[fit.name] = record
        return self._records.get(fit.name)

    def rung(self, fit: Fit, epoch: int) -> Rung | None:
        if (fit.name, epoch) not in self._rungs and (rung := self.store.rung(fit, epoch)):
            self._rungs[fit.name, epoch] = rung
        return self._rungs.get((fit.name, epoch))

    def weights(self, fit: Fit, component: Component) -> Location:
        return self.store.weights(fit, component, self.record(fit))

    def diverged(self, fit: Fit) -> bool:
        """Itself or a stage before it."""
        records = (self.record(each) for each in (*fit.ancestors, fit))
        return any(record and record.outcome == "diverged" for record in records)

    def done(self, fit: Fit) -> bool:
        if fit.key not in self._done and (
            self.diverged(fit) or (self.record(fit) and self.store.has_scores(fit))
        ):
            self._done.add(fit.key)
        return fit.key in self._done

    def survivors(self, member: Member) -> tuple[list[Fit], int | None]:
        """The candidates still in a member's search, and the rung that they have yet to reach."""
        fits = list(member.candidates)
        for epoch, keep in member.rungs:
            rungs = [self.rung(fit, epoch) for fit in fits]
            if not all(rungs):
                return fits, epoch
            aucs = {fit.name: rung.validation_auc or 0 for fit, rung in zip(fits, rungs, strict=True) if rung}
            fits = sorted(fits, key=lambda fit: -aucs[fit.name])[:keep]
        return fits, None

    def settled(self, member: Member) -> bool:
        """Nothing is left to run for it."""
        return not self._next(member)[0]

    def unfinished(self) -> list[Fit]:
        """Without the candidates that a search has dropped."""
        members = [member for member in self.plan.members if not self.settled(member)]
        fits = [fit for each in members for fit in (*each.candidates[0].ancestors, *self.survivors(each)[0])]
        return [fit for fit in fits if not self.done(fit)]

    def ready(self, busy: Iterable[str] = (), groups_by_fit: Mapping[str, str] | None = None) -> list[Trial]:
        """Trials whose parents have ended, leaving out the fits named in `busy`. Parents come first.

        Fits that `groups_by_fit` puts in different groups do not share a trial.
        """
        taken = set(busy)
        groups: dict[Any, list[Fit]] = {}
        for member in self.plan.longest_first:
            fits, stop_epoch = self._next(member)
            for fit in fits:
                if fit.name not in taken:
                    taken.add(fit.name)
                    group = (groups_by_fit or {}).get(fit.name)
                    groups.setdefault((sharing_key(fit), group, stop_epoch), []).append(fit)
        return [
            Trial(tuple(fits[start : start + _MOST_FITS_IN_A_TRIAL]), stop_epoch)
            for (*_, stop_epoch), fits in groups.items()
            for start in range(0, len(fits), _MOST_FITS_IN_A_TRIAL)
        ]

    def _next(self, member: Member) -> tuple[list[Fit], int | None]:
        for ancestor in member.candidates[0].ancestors:
            if not self.done(ancestor):
                return [ancestor], None
            if self.diverged(ancestor):
                return [], None
        fits, stop_epoch = self.survivors(member)
        if stop_epoch:
            return [fit for fit in fits if self.rung(fit, stop_epoch) is None], stop_epoch
        return [fit for fit in fits if not self.done(fit)], None


def sharing_key(fit: Fit) -> Any:
    """Equal for fits that would compute the same features from the same batches."""
    stage, network, training = fit.stage, fit.stage.network, fit.stage.training
    if not fit.shares_backbone:
        return fit.name
    return (
        (
            fit.partition.learning_digest,
            fit.scores_name,
            fit.seed,
            fit.parent and fit.parent.name,
            fit.initial,
        ),
        (stage.task, stage.input, stage.augment, network.backbone, network.needs_map),
        (training.batch_size, training.accumulate, training.sampling, training.passes, training.precision),
    )
