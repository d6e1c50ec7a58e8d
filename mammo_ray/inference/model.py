"""A saved model, loaded and ready to score."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from mammo_ray.errors import DamagedFileError
from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.preparation import prepare
from mammo_ray.inference.record import ModelRecord, SavedNetwork, read_model_record
from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.classifier import Classifier, log_odds, to_grey
from mammo_ray.networks.head import Head
from mammo_ray.settings import Input, Stage
from mammo_ray.storage import Location, Place
from mammo_ray.training.cards import card_problem
from mammo_ray.training.device import Compute

if TYPE_CHECKING:
    import pandas as pd

    from mammo_ray.inference.sources import Scorable

_VIEWS_AT_ONCE = 32


def load_model(folder: Place) -> "Model":
    """`folder` is a run's `models/<arm>`, or one `fold-K` in it."""
    location = Location.of(folder)
    return Model(read_model_record(location), location)


class Ensemble(nn.Module):
    """One prepared batch for each of `inputs`, to calibrated probabilities."""

    def __init__(self, record: ModelRecord, folds: list[list[Classifier]]) -> None:
        super().__init__()
        self.folds: Any = nn.ModuleList(map(nn.ModuleList, folds))
        self.inputs = list(dict.fromkeys(net.backbone.source for fold in folds for net in fold))
        self._calibrations = [fold.calibration for fold in record.folds]

    def forward(self, *greys: Tensor) -> Tensor:
        scores = []
        for nets, calibration in zip(self.folds, self._calibrations, strict=True):
            each = [log_odds(net(greys[self.inputs.index(net.backbone.source)])) for net in nets]
            scores.append(
                (calibration.slope * torch.stack(each).mean(0).double() + calibration.intercept).sigmoid()
            )
        return torch.stack(scores).mean(0)


class Model:
    def __init__(
        self, record: ModelRecord, folder: Location, files: Mapping[str, Location] | None = None
    ) -> None:
        """`files` says where the weights lie while they are not yet in `folder`."""
        self.record, self.folder, self._files = record, folder, files or {}
        self.compute = Compute(torch.device("cpu" if card_problem() else "cuda"), torch.float32)

    @cached_property
    def network(self) -> Ensemble:
        folds = [[self._classifier(saved) for saved in fold.networks] for fold in self.record.folds]
        network = Ensemble(self.record, folds).eval().requires_grad_(False)
        self.compute.place(network)
        return network

    def prepared(self, pictures: Sequence[Picture], settings: Input) -> Tensor:
        return to_grey(self.compute.send(np.stack([prepare(picture, settings) for picture in pictures])))

    def score(self, pictures: Sequence[Picture]) -> np.ndarray:
        """The probability of malignancy for each picture alone."""
        size = _VIEWS_AT_ONCE // max(saved.stage.test_views for saved in self.record.folds[0].networks)
        scores = [np.empty(0)]
        with torch.no_grad(), self.compute.exact():
            for start in range(0, len(pictures), size):
                greys = [self.prepared(pictures[start : start + size], each) for each in self.network.inputs]
                scores.append(self.network(*greys).cpu().numpy())
        return np.concatenate(scores)

    def predict(
        self,
        source: "Scorable",
        box: tuple[float, float, float, float] | None = None,
        spacing_mm: tuple[float, float] | None = None,
    ) -> "pd.DataFrame":
        """The rows of `scores.csv` for an image, a manifest or a dataset, computed in this process."""
        from mammo_ray.inference.scoring import score_here, scores_table
        from mammo_ray.inference.sources import open_source

        opened = open_source(source, self.record, box, spacing_mm)
        return scores_table(list(score_here(self, opened.parts, explain=None)), opened, self.record)

    def _classifier(self, saved: SavedNetwork) -> Classifier:
        classifier = copy.deepcopy(_blank(saved.stage))
        for part, name in (("backbone", saved.backbone), ("head", saved.head)):
            file, remedy = self._files.get(name, self.folder / name), "Copy the model again."
            try:
                weights = load(file.read_checked(saved.checksums.get(part), remedy))
                getattr(classifier, part).load_state_dict(weights, assign=True)
            except (SafetensorError, RuntimeError) as error:
                raise DamagedFileError.of(file, remedy) from error
        return classifier


@lru_cache(maxsize=4)
def _blank(stage: Stage) -> Classifier:
    """Copied for each fold, because drawing random weights takes longer than loading the real ones."""
    backbone = Backbone(stage.network, stage.input)
    blank = Classifier(backbone, Head(stage.network, backbone.output_shape(), classes=2), stage.test_views)
    # Only shapes remain of what a file will replace, so a copy costs no memory.
    blank.load_state_dict({name: value.to("meta") for name, value in blank.state_dict().items()}, assign=True)
    return blank
