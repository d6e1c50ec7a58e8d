"""Where the driver and its trials leave word for each other, outside what Tune logs."""

from typing import NamedTuple

import ray


class Task(NamedTuple):
    """What a Tune trial does when it next runs."""

    fits: tuple[str, ...]
    """By `Fit.key`."""
    until: int | None
    shared: bool
    """The trial began with several fits."""


@ray.remote(num_cpus=0)
class Board:
    """All is keyed by the Tune trial's name."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}
        self._failures: dict[str, str] = {}
        self._epochs: dict[str, float] = {}
        self._posts = 0

    def assign(self, trial: str, task: Task) -> None:
        self._tasks[trial] = task
        self._epochs.pop(trial, None)

    def task(self, trial: str) -> Task:
        return self._tasks[trial]

    def fail(self, trial: str, reason: str) -> None:
        self._failures[trial] = reason

    def failure(self, trial: str) -> str | None:
        return self._failures.get(trial)

    def post(self, trial: str, epochs: float) -> None:
        self._epochs[trial] = epochs
        self._posts += 1

    def read(self) -> tuple[dict[str, float], int]:
        return self._epochs, self._posts
