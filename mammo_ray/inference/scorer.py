"""A saved model's networks, from pictures to calibrated probabilities."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor, nn

from mammo_ray.errors import DamagedFileError
from mammo_ray.imaging.picture import Picture
from mammo_ray.inference.record import ModelRecord, SavedNetwork
from mammo_ray.networks.backbone import Backbone
from mammo_ray.plugins import Plugin
from mammo_ray.settings import Stage
from mammo_ray.storage import Location
from mammo_ray.tasks.augment import to_grey
from mammo_ray.tasks.registry import build_task
from mammo_ray.tasks.task import NetworkParts, Task
from mammo_ray.training.cards import card_problem
from mammo_ray.training.device import Compute

_VIEWS_AT_ONCE = 32


class Member(nn.Module):
    """One trained network, from prepared pictures in 0..1 to log-odds."""

    def __init__(self, stage: Stage, plugins: Sequence[Plugin]) -> None:
        super().__init__()
        # Scoring needs no loss, so it does not need the plug-in that offered one.
        training = stage.training.model_copy(update={"loss": "cross_entropy"})
        self.task = build_task(stage.model_copy(update={"training": training}), plugins)
        self.backbone = Backbone(stage.network, stage.input, plugins)
        self.head = self.task.build_head(self.backbone.output_shape())

    @property
    def preparation(self) -> tuple:
        """Equal for members that take the same pixels."""
        return self.task.stage.input, self.task.prepare

    def forward(self, grey: Tensor) -> Tensor:
        network = NetworkParts(self.backbone, self.head, self.backbone.normalise)
        return self.task.log_odds(self.task.predict(network, grey, self.task.stage.test_views))


class Ensemble(nn.Module):
    """From one prepared batch for each of `tasks` to calibrated probabilities."""

    def __init__(self, record: ModelRecord, folds: list[list[Member]]) -> None:
        super().__init__()
        self.folds: Any = nn.ModuleList(map(nn.ModuleList, folds))
        tasks = {member.preparation: member.task for fold in folds for member in fold}
        self.tasks, self._preparations = list(tasks.values()), list(tasks)
        self.inputs = [task.stage.input for task in self.tasks]
        self._calibrations = [fold.calibration for fold in record.folds]

    def forward(self, *greys: Tensor) -> Tensor:
        scores = []
        for members, calibration in zip(self.folds, self._calibrations, strict=True):
            each = [member(greys[self._preparations.index(member.preparation)]) for member in members]
            scores.append(
                (calibration.slope * torch.stack(each).mean(0).double() + calibration.intercept).sigmoid()
            )
        return torch.stack(scores).mean(0)


class Scorer:
    def __init__(
        self,
        record: ModelRecord,
        folder: Location,
        plugins: tuple[Plugin, ...] = (),
        files: Mapping[str, Location] | None = None,
    ) -> None:
        """`files` says where the weights lie while they are not yet in `folder`."""
        self.record, self.folder, self.plugins, self._files = record, folder, plugins, files or {}
        self.compute = Compute(torch.device("cpu" if card_problem() else "cuda"), torch.float32)

    @cached_property
    def network(self) -> Ensemble:
        folds = [[self._member(saved) for saved in fold.networks] for fold in self.record.folds]
        return Ensemble(self.record, folds).eval().requires_grad_(False)

    def prepared(self, pictures: Sequence[Picture], task: Task) -> Tensor:
        return to_grey(
            np.stack([task.prepare(each, task.stage.input) for each in pictures]), self.compute.device
        )

    def score(self, pictures: Sequence[Picture]) -> np.ndarray:
        """The probability of malignancy for each picture alone."""
        size = _VIEWS_AT_ONCE // max(saved.stage.test_views for saved in self.record.folds[0].networks)
        scores = [np.empty(0)]
        with torch.no_grad(), self.compute.exact():
            for start in range(0, len(pictures), size):
                greys = [self.prepared(pictures[start : start + size], task) for task in self.network.tasks]
                scores.append(self.network(*greys).cpu().numpy())
        return np.concatenate(scores)

    def _member(self, saved: SavedNetwork) -> Member:
        member = copy.deepcopy(_blank(saved.stage, self.plugins))
        for component, name in (("backbone", saved.backbone), ("head", saved.head)):
            file, remedy = self._files.get(name, self.folder / name), "Copy the model again."
            try:
                weights = load(file.read_checked(saved.checksums.get(component), remedy))
                getattr(member, component).load_state_dict(weights, assign=True)
            except (SafetensorError, RuntimeError) as error:
                raise DamagedFileError.of(file, remedy) from error
            self.compute.move(
                getattr(member, component), fast_kernels="cpu_kernels" in member.task.accelerators
            )
        return member


@lru_cache(maxsize=4)
def _blank(stage: Stage, plugins: tuple[Plugin, ...]) -> Member:
    """Copied for each fold, because drawing random weights takes longer than loading the real ones."""
    with torch.random.fork_rng([]):
        blank = Member(stage, plugins)
    # Only shapes remain of what a file will replace, so a copy costs no memory.
    blank.load_state_dict({name: value.to("meta") for name, value in blank.state_dict().items()}, assign=True)
    return blank
