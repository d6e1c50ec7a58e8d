"""How a fit went."""

from typing import Literal

from pydantic import BaseModel

Outcome = Literal["trained", "constant", "diverged"]


class Epoch(BaseModel):
    """A figure is None where it is not finite or, for the AUC, not defined."""

    epoch: int
    """Counts from 1."""
    train_loss: float | None
    train_accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None
    validation_auc: float | None
    seconds: float
    images_per_second: float
    data_wait_seconds: float
