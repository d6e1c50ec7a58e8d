"""One label for each picture: benign or malignant, or a cell's line."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mammo_ray.errors import UserError
from mammo_ray.evaluation.metrics import auc
from mammo_ray.networks.head import Head
from mammo_ray.tasks import augment
from mammo_ray.tasks.augment import centre_crop, send, turned
from mammo_ray.tasks.losses import smoothed
from mammo_ray.tasks.task import NetworkParts, Targets, Task


class Classification(Task):
    """The default task, and the usual base of a plug-in's. Its outputs are logits, batch by classes.

    Args:
        stage: The stage's settings.
        class_counts: How many training samples each class has.
        criterion: The function that `training.loss` names.

    Example:
        >>> @mammo_ray.register_task("mirror_consistent")
        ... class MirrorConsistent(mammo_ray.Classification):
        ...     def loss(self, network, pictures, labels):
        ...         plain, mirrored = (network.head(network.backbone(x)) for x in (pictures, pictures.flip(-1)))
        ...         return {"loss": self.criterion(plain, labels) + (plain - mirrored).square().mean(1)}
    """

    accelerators = frozenset({"cpu_kernels", "cuda_graphs", "shared_backbone"})

    def build_head(self, shape: torch.Size) -> nn.Module:
        return Head(self.stage.network, shape, self.classes)

    def augment(
        self, grey: Tensor, targets: Targets, generators: Sequence[np.random.Generator], network: NetworkParts
    ) -> tuple[Tensor, Tensor]:
        settings = self.stage.augment
        draws = augment.draw(settings, generators)
        pictures = network.normalise(
            augment.warp(grey, send(draws.warps, grey.device), self.stage.input.shape)
        )
        if settings.intensity:
            pictures = augment.tone(pictures, send(draws.tones, grey.device))
        return pictures, send(targets["label"], grey.device)

    def loss(self, network: NetworkParts, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        logits = network.head(network.backbone(inputs)).float()
        losses = smoothed(self.criterion, logits, targets, self.stage.training.label_smoothing)
        if self.stage.training.class_weights:
            losses = losses * send(self._class_weights.astype(np.float32), losses.device)[targets]
        return {"loss": losses, "accuracy": logits.argmax(1) == targets}

    def predict(self, network: NetworkParts, grey: Tensor, views: int) -> Tensor:
        window = centre_crop(grey, self.stage.input.shape)
        pictures = torch.cat([network.normalise(turned(window, symmetry)) for symmetry in range(views)])
        return network.head(network.backbone(pictures)).unflatten(0, (views, -1)).mean(0)

    def log_odds(self, outputs: Tensor) -> Tensor:
        return outputs[:, 1] - outputs[:, 0]

    def figures(self, outputs: Tensor, targets: Targets) -> dict[str, float | None]:
        labels = torch.tensor(targets["label"])
        # Weighted as in training, or the lowest loss would mark the epoch that has learnt the least of the weights.
        weights = (self._class_weights * self._sampling_factors)[targets["label"]]
        losses = smoothed(self.criterion, outputs.double(), labels, 0)
        return {
            "loss": float(np.average(losses.numpy(), weights=weights)),
            "accuracy": (outputs.argmax(1) == labels).float().mean().item(),
            "auc": auc(targets["label"], self.log_odds(outputs).numpy()) if self.classes == 2 else None,
        }

    def penalty(self, head: nn.Module) -> Tensor | None:
        if not self.stage.training.l2:
            return None
        dense = head.dense if isinstance(head, Head) else head
        return self.stage.training.l2 * next(dense.parameters()).square().sum()

    def sampling_weights(self, targets: Targets) -> np.ndarray | None:
        return (
            self._sampling_factors[targets["label"]] if self.stage.training.sampling == "balanced" else None
        )

    @property
    def log_odds_bias(self) -> float:
        benign, malignant = (self._class_weights * self._sampling_factors)[:2]
        return math.log(malignant / benign)

    @cached_property
    def _sampling_factors(self) -> np.ndarray:
        balanced = self.stage.training.sampling == "balanced"
        return 1 / self.class_counts if balanced else np.ones(self.classes)

    @cached_property
    def _class_weights(self) -> np.ndarray:
        """They average 1 over the samples drawn, so that they do not change the learning rate."""
        given, drawn = self.stage.training.class_weights, self.class_counts * self._sampling_factors
        weights = 1 / drawn if given == "balanced" else np.array(given or [1.0] * self.classes)
        if len(weights) != self.classes:
            raise UserError(
                f"training.class_weights has {len(weights)} values, and the stage {self.stage.name} has "
                f"{self.classes} classes. Set it for one stage, as in stages.mammograms.training.class_weights."
            )
        return weights / np.average(weights, weights=drawn)
