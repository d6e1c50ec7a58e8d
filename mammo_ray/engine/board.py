"""Where workers tell the driver that they are alive, and how far they are."""

import ray


@ray.remote(num_cpus=0)
class Board:
    def __init__(self) -> None:
        self._epochs: dict[str, float] = {}
        self._posts = 0

    def post(self, trial: str, epochs: float) -> None:
        self._epochs[trial] = epochs
        self._posts += 1

    def read(self) -> tuple[dict[str, float], int]:
        return self._epochs, self._posts
