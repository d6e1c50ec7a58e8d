"""Where the driver and its trials leave word for each other, outside what Tune logs."""

from typing import NamedTuple

import ray


class Assignment(NamedTuple):
    """What a Tune trial does when it next runs."""

    fits: tuple[str, ...]
    """By `Fit.key`."""
    stop_epoch: int | None
    shared: bool
    """The trial began with several fits."""


@ray.remote(num_cpus=0)
class Heartbeat:
    """All is keyed by the Tune trial's name."""

    def __init__(self) -> None:
        self._assignments: dict[str, Assignment] = {}
        self._failures: dict[str, str] = {}
        self._epochs: dict[str, float] = {}
        self._posts = 0

    def assign(self, trial: str, assignment: Assignment) -> None:
        self._assignments[trial] = assignment
        self._epochs.pop(trial, None)

    def assignment(self, trial: str) -> Assignment:
        return self._assignments[trial]

    def fail(self, trial: str, reason: str) -> None:
        self._failures[trial] = reason

    def failure(self, trial: str) -> str | None:
        return self._failures.get(trial)

    def post(self, trial: str, epochs: float) -> None:
        self._epochs[trial] = epochs
        self._posts += 1

    def read(self) -> tuple[dict[str, float], int]:
        return self._epochs, self._posts
