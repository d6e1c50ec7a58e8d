"""One fit in progress: its network, optimiser and history."""

import io
import math

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from mammo_ray.networks.backbone import Backbone
from mammo_ray.tasks.task import Task
from mammo_ray.training.device import Compute
from mammo_ray.training.distributed import DistributedContext
from mammo_ray.training.history import Epoch, Outcome
from mammo_ray.training.optimizer import build_optimizer
from mammo_ray.training.schedule import learning_rate


class TrainState(BaseModel):
    """What a checkpoint holds beside tensors."""

    history: list[Epoch] = []
    steps: int = 0
    best_epoch: int = 0
    best_loss: float | None = None
    kept_epoch: int = 0
    outcome: Outcome = "trained"


class Learner:
    def __init__(self, task: Task, backbone: Backbone, head: nn.Module, compute: Compute) -> None:
        stage = task.stage
        self.task, self.stage, self.backbone, self.head = task, stage, backbone, head
        self.state = TrainState()
        # A fixed backbone is left out of checkpoints: it is large, shared and never changes.
        self._changing = nn.ModuleList([head] if stage.network.fixed_backbone else [head, backbone])
        self._optimizer = build_optimizer(backbone, head, stage.training)
        self._scaler = compute.scaler()
        self._kept: dict[str, Tensor] = {}

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return len(self.state.history)

    @property
    def trained_weights(self) -> int:
        return sum(value.numel() for value in self._changing.parameters() if value.requires_grad)

    @property
    def finished(self) -> bool:
        settings = self.stage.training
        stale = settings.patience is not None and self.epoch - self.state.best_epoch >= settings.patience
        return self.epoch >= settings.epochs or stale or self.state.outcome == "diverged"

    def backward(self, per_sample: dict[str, Tensor], weight: float, penalty_share: float) -> Tensor:
        """Adds a batch's gradients. Gives its summed loss, summed accuracy and count, still on the device."""
        loss = per_sample["loss"].float().sum()
        objective = loss * weight
        if penalty_share and (penalty := self.task.penalty(self.head)) is not None:
            objective = objective + penalty_share * penalty
        self._scaler.scale(objective).backward()
        hits = per_sample["accuracy"].sum() if "accuracy" in per_sample else torch.full_like(loss, math.nan)
        return torch.stack([loss.detach(), hits, torch.full_like(loss, len(per_sample["loss"]))]) * (
            weight > 0
        )

    def update(self, steps_per_epoch: int, distributed: DistributedContext) -> None:
        settings = self.stage.training
        distributed.all_reduce(
            [value.grad for value in self._changing.parameters() if value.grad is not None]
        )
        if settings.clip_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._changing.parameters(), settings.clip_norm)
        rate = learning_rate(settings, self.state.steps, steps_per_epoch)
        for group in self._optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.state.steps += 1

    def close_epoch(self, epoch: Epoch, constant: bool) -> None:
        state = self.state
        state.history.append(epoch)
        if epoch.train_loss is None or epoch.validation_loss is None:
            state.outcome = "diverged"
            return
        improved = epoch.validation_loss < (math.inf if state.best_loss is None else state.best_loss)
        if improved:
            state.best_epoch, state.best_loss = epoch.epoch, epoch.validation_loss
        keep_best = self.stage.training.keep == "best"
        if improved or not keep_best:
            state.kept_epoch = epoch.epoch
            state.outcome = "constant" if constant else "trained"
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
        saved = {
            "standing": self.state.model_dump_json(),
            "weights": self._changing.state_dict(),
            "kept": self._kept,
            "optimizer": self._optimizer.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
        }
        torch.save(saved, buffer := io.BytesIO())
        return buffer.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        saved = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        self.state = TrainState.model_validate_json(saved["standing"])
        self._changing.load_state_dict(saved["weights"])
        self._kept = saved["kept"]
        # The groups say which kernels to use, and this may be another kind of device.
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": saved["optimizer"]})
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])
