"""One fit in progress: its network, optimiser and history."""

import io
import math

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn import functional

from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.head import Head
from mammo_ray.settings import Stage
from mammo_ray.training.device import Compute
from mammo_ray.training.feed import Batch
from mammo_ray.training.history import Epoch, Outcome
from mammo_ray.training.optimizer import build_optimizer
from mammo_ray.training.schedule import learning_rate
from mammo_ray.training.team import Team


class Standing(BaseModel):
    """What a checkpoint holds beside tensors."""

    history: list[Epoch] = []
    steps: int = 0
    best_epoch: int = 0
    best_loss: float | None = None
    kept_epoch: int = 0
    outcome: Outcome = "trained"


class Learner:
    def __init__(self, stage: Stage, backbone: Backbone, head: Head, compute: Compute) -> None:
        self.stage, self.backbone, self.head = stage, backbone, head
        self.standing = Standing()
        # A fixed backbone is left out of checkpoints: it is large, shared and never changes.
        self._changing = nn.ModuleList([head] if stage.network.fixed_backbone else [head, backbone])
        self._optimizer = build_optimizer(backbone, head, stage.training)
        self._autocast, self._scaler = compute.autocast, compute.scaler()
        self._kept: dict[str, Tensor] = {}

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return len(self.standing.history)

    @property
    def trained_weights(self) -> int:
        return sum(value.numel() for value in self._changing.parameters() if value.requires_grad)

    @property
    def finished(self) -> bool:
        settings = self.stage.training
        stale = settings.patience is not None and self.epoch - self.standing.best_epoch >= settings.patience
        return self.epoch >= settings.epochs or stale or self.standing.outcome == "diverged"

    def step(self, features: Tensor, batch: Batch, steps_per_epoch: int, team: Team) -> Tensor:
        """Update the weights. Gives summed loss and hits, left on the device so that the host does not wait."""
        settings = self.stage.training
        with self._autocast():
            logits = self.head(features).float()
        loss = functional.cross_entropy(
            logits, batch.labels, reduction="sum", label_smoothing=settings.label_smoothing
        )
        objective = loss * batch.weight
        if settings.l2:
            objective = (
                objective + settings.l2 / team.size * next(self.head.dense.parameters()).square().sum()
            )
        self._scaler.scale(objective).backward()
        team.add_up([value.grad for value in self._changing.parameters() if value.grad is not None])

        rate = learning_rate(settings, self.standing.steps, steps_per_epoch)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.standing.steps += 1
        return torch.stack([loss.detach(), (logits.argmax(1) == batch.labels).sum()]) * (batch.weight > 0)

    def close_epoch(self, epoch: Epoch, constant: bool) -> None:
        standing = self.standing
        standing.history.append(epoch)
        if epoch.train_loss is None or epoch.validation_loss is None:
            standing.outcome = "diverged"
            return
        improved = epoch.validation_loss < (math.inf if standing.best_loss is None else standing.best_loss)
        if improved:
            standing.best_epoch, standing.best_loss = epoch.epoch, epoch.validation_loss
        keep_best = self.stage.training.keep == "best"
        if improved or not keep_best:
            standing.kept_epoch = epoch.epoch
            standing.outcome = "constant" if constant else "trained"
        if improved and keep_best:
            self._kept.clear()
            self._kept = {name: value.clone() for name, value in self._changing.state_dict().items()}

    def settle(self) -> None:
        """Take the kept epoch's weights and let go of what only training needs."""
        if self._kept:
            self._changing.load_state_dict(self._kept)
        self._kept = {}
        self._optimizer.state.clear()

    def checkpoint(self) -> bytes:
        state = {
            "standing": self.standing.model_dump_json(),
            "weights": self._changing.state_dict(),
            "kept": self._kept,
            "optimizer": self._optimizer.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
        }
        torch.save(state, buffer := io.BytesIO())
        return buffer.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        state = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self.standing = Standing.model_validate_json(state["standing"])
        self._changing.load_state_dict(state["weights"])
        self._kept = state["kept"]
        # The groups say which kernels to use, and this may be another kind of device.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]})
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
