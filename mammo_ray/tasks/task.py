"""What the trainer needs to know about the thing that is learnt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mammo_ray.evaluation.metrics import auc
from mammo_ray.imaging.preparation import prepare
from mammo_ray.settings import Stage
from mammo_ray.tasks.losses import Loss

if TYPE_CHECKING:
    import pandas as pd

Accelerator = Literal["cpu_kernels", "cuda_graphs", "shared_backbone"]
Targets = Mapping[str, np.ndarray]
"""For each of a task's `target_columns`, one value for each sample."""


@dataclass(frozen=True)
class NetworkParts:
    """A fit's network, as a task calls it."""

    backbone: Callable[[Tensor], Tensor]
    """From normalised pictures to features, batch by channels by rows by columns."""
    head: Callable[..., Any]
    """The module that `build_head` gave."""
    normalise: Callable[[Tensor], Tensor]
    """From one channel in 0..1 to the three that the backbone expects."""


class Task(ABC):
    """What a stage learns: its examples, their augmentation, the head, the loss and the scores.

    Most plug-ins subclass `Classification` and replace a method or two. Each of them gets pictures as `grey`: a
    tensor of batch by 1 by rows by columns, in 0..1, on the training device.

    Args:
        stage: The stage's settings.
        class_counts: How many training samples each class has. A saved model gives `(1, 1)`.
        criterion: The function that `training.loss` names.

    Example:
        >>> @mammo_ray.register_task("linear")
        ... class Linear(mammo_ray.Classification):
        ...     def build_head(self, shape):
        ...         return nn.Sequential(nn.Flatten(), nn.Linear(shape.numel(), self.classes))
    """

    accelerators: ClassVar[frozenset[Accelerator]] = frozenset()
    """`cuda_graphs` and `shared_backbone` are right only if `loss` and `predict` each call the backbone once, on
    the pictures that they are given. So a subclass inherits none, and must name them again."""
    target_columns: ClassVar[tuple[str, ...]] = ("label",)
    """The columns of `examples` that reach the methods below as `targets`."""
    prepare = staticmethod(prepare)
    """From a stored picture and `stage.input` to uint16 pixels of `stage.input.prepared_shape`."""

    def __init_subclass__(cls) -> None:
        cls.accelerators = frozenset(vars(cls).get("accelerators", ()))

    def __init__(self, stage: Stage, class_counts: Sequence[int], criterion: Loss) -> None:
        self.stage, self.class_counts, self.criterion = stage, np.maximum(class_counts, 1), criterion
        self.classes = len(class_counts)

    @classmethod
    def examples(cls, samples: "pd.DataFrame") -> "pd.DataFrame":
        """One row for each value of the column `example`, with the task's `target_columns`. It keeps the index.

        By default an image is malignant if any of its lesions is, and that lesion then stands for it.
        """
        ordered = samples.sort_values(["example", "label", "sample_id"], ascending=[True, False, True])
        return ordered.drop_duplicates("example")

    @abstractmethod
    def build_head(self, shape: torch.Size) -> nn.Module:
        """For features of `shape`: channels by rows by columns."""

    @abstractmethod
    def augment(
        self, grey: Tensor, targets: Targets, generators: Sequence[np.random.Generator], network: NetworkParts
    ) -> tuple[Any, Any]:
        """Changes pictures and targets together, and gives the two that `loss` takes.

        Each sample has its own generator, so that its changes depend on neither its batch nor its worker.
        """

    @abstractmethod
    def loss(self, network: NetworkParts, inputs: Any, targets: Any) -> dict[str, Tensor]:
        """Each sample's `loss`, and optionally its `accuracy` as 0 or 1."""

    @abstractmethod
    def predict(self, network: NetworkParts, grey: Tensor, views: int) -> Tensor:
        """A row of outputs for each picture, from `views` flips and turns. It is never given a target."""

    @abstractmethod
    def log_odds(self, outputs: Tensor) -> Tensor:
        """Of malignancy, for each row that `predict` gave. Calibration, statistics and the report start here."""

    def figures(self, outputs: Tensor, targets: Targets) -> dict[str, float | None]:
        """The validation `loss`, `accuracy` and `auc`."""
        log_odds, labels = self.log_odds(outputs).double(), torch.tensor(targets["label"])
        return {
            "loss": functional.binary_cross_entropy_with_logits(log_odds, labels.double()).item(),
            "accuracy": ((log_odds > 0) == labels).float().mean().item(),
            "auc": auc(targets["label"], log_odds.numpy()),
        }

    def penalty(self, head: nn.Module) -> Tensor | None:
        """Added to the loss once in each optimiser step."""
        return None

    def sampling_weights(self, targets: Targets) -> np.ndarray | None:
        """How often each training sample is drawn, relative to the others. None draws each once in a pass."""
        return None

    @property
    def log_odds_bias(self) -> float:
        """By how much reweighting the classes raises the log-odds above those of the true prevalence."""
        return 0
