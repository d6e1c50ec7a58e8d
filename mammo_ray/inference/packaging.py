"""From an arm's scored folds to the files of its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas as pd

from mammo_ray import __version__
from mammo_ray.inference.card import model_card
from mammo_ray.inference.provenance import Domain, Seen
from mammo_ray.inference.record import MODEL_RECORD, ModelRecord, SavedFold, SavedNetwork
from mammo_ray.plugins import Plugin, offering
from mammo_ray.storage import Location, record_bytes
from mammo_ray.studies.cohort import Cohort
from mammo_ray.studies.fit_store import COMPONENTS, Component
from mammo_ray.studies.plan import Fit
from mammo_ray.studies.predictions import ScoredFold
from mammo_ray.studies.state import StudyState

_HEADLINES = ("auc", "sensitivity", "specificity", "accuracy", "average_precision", "brier")


@dataclass(frozen=True)
class Packager:
    cohort: Cohort
    state: StudyState
    results: Mapping[str, Any]
    ancestor: ModelRecord | None
    """The model that the study started from."""

    def files(self, folds: Sequence[ScoredFold]) -> dict[str, bytes | Location]:
        """By their names within the model's folder."""
        files = self._described(self.record(folds, nested=True))
        for fold in folds:
            own = self._described(self.record([fold])) | self.weights(fold)
            files |= {f"fold-{fold.fold}/{name}": content for name, content in own.items()}
        return files

    def weights(self, fold: ScoredFold) -> dict[str, Location]:
        return {
            self._file(fit, component): self.state.weights(fit, component)
            for fit in fold.fits
            for component in COMPONENTS
        }

    def record(self, folds: Sequence[ScoredFold], nested: bool = False) -> ModelRecord:
        chains = [each for fold in folds for fit in fold.fits for each in (*fit.ancestors, fit)]
        rows = pd.concat([fit.partition.learning for fit in chains if fit.stage.input.unit != "cell"])
        samples = self.cohort.samples_of(rows)
        cards = [self.cohort.datasets[name].card for name in rows["dataset"].unique()]
        earlier = [self.ancestor] if self.ancestor else []
        figures = self.results["arms"][folds[0].arm]
        return ModelRecord(
            version=__version__,
            study=self.cohort.study.name,
            arm=folds[0].arm,
            unit=folds[0].fits[0].stage.input.unit,
            folds=[self._saved(fold, f"fold-{fold.fold}/" if nested else "") for fold in folds],
            threshold=fmean(fold.threshold for fold in folds),
            lesion_threshold=fmean(fold.lesion_threshold for fold in folds),
            trained_on=self._seen(samples, "train") + [seen for each in earlier for seen in each.trained_on],
            validated_on=self._seen(samples, "validation")
            + [seen for each in earlier for seen in each.validated_on],
            domain=Domain.of(samples, [each.domain for each in earlier]),
            picture_format=max(card.format for card in cards),
            plugins={plugin.digest: plugin.module for plugin in scoring_plugins(folds)},
            supplied_weights=any(each.supplied_weights for each in earlier)
            or any(fit.stage.network.weights for fit in chains),
            normal_images=self.cohort.study.normal_images,
            phantom=any(card.phantom for card in cards),
            metrics={name: value for name, value in figures.items() if name in _HEADLINES},
        )

    def _described(self, record: ModelRecord) -> dict[str, bytes | Location]:
        return {MODEL_RECORD: record_bytes(record), "model-card.md": model_card(record, self.cohort).encode()}

    def _seen(self, rows: pd.DataFrame, role: str) -> list[Seen]:
        parts = rows[rows["role"] == role].groupby("dataset")
        return [Seen.of(part, self.cohort.datasets[str(name)].card.ids) for name, part in parts]

    def _saved(self, fold: ScoredFold, prefix: str) -> SavedFold:
        networks = [
            SavedNetwork(
                fit=fit.name,
                stage=fit.stage,
                checksums=record.checksums if (record := self.state.record(fit)) else {},
                **{component: prefix + self._file(fit, component) for component in COMPONENTS},
            )
            for fit in fold.fits
        ]
        return SavedFold(fold=fold.fold, networks=networks, calibration=fold.calibration)

    def _file(self, fit: Fit, component: Component) -> str:
        return f"{fit.name}-{self.state.weights(fit, component).parent.name}-{component}.safetensors"


def scoring_plugins(folds: Sequence[ScoredFold]) -> tuple[Plugin, ...]:
    """Without those that offer only a loss."""
    fits = [fit for fold in folds for fit in fold.fits]
    networks = [offering(fit.plugins, "network", fit.stage.network.backbone) for fit in fits]
    tasks = [offering(fit.plugins, "task", fit.stage.task) for fit in fits]
    return tuple(dict.fromkeys(filter(None, networks + tasks)))
