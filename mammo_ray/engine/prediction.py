"""Scoring a large source with Ray Data."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import ray
import ray.data
import torch

from mammo_ray.engine.capacity import Capacity
from mammo_ray.engine.failures import stopping_plainly
from mammo_ray.inference.scorer import Scorer
from mammo_ray.inference.scoring import score_here
from mammo_ray.inference.sources import SourcePart
from mammo_ray.storage import Location

_MOST_SCORERS = 8
_THREADS = 2


class _ScoringActor:
    def __init__(self, model: tuple, parts: Sequence[SourcePart], explain: Location | None) -> None:
        torch.set_num_threads(_THREADS)
        self._model, self._parts, self._explain = Scorer(*model), parts, explain

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        (scored,) = score_here(self._model, [self._parts[row["id"]]], self._explain)
        return {"table": scored.to_parquet()}


def score_with_ray(
    model: Scorer, parts: Sequence[SourcePart], explain: Location | None, capacity: Capacity
) -> Iterator[pd.DataFrame]:
    cpus = min(_THREADS, max(machine.cpus for machine in capacity.machines))
    room = capacity.gpus or capacity.cpus // max(cpus, 1)
    pool = ray.data.ActorPoolStrategy(min_size=1, max_size=max(1, min(room, _MOST_SCORERS, len(parts))))
    resources: dict[str, Any] = {"num_gpus": 1, "num_cpus": 0} if capacity.gpus else {"num_cpus": cpus}
    described = model.record, model.folder, model.plugins
    numbered = ray.data.from_items([{"id": n} for n in range(len(parts))], override_num_blocks=len(parts))
    scored = numbered.map(
        _ScoringActor, fn_constructor_args=(described, parts, explain), compute=pool, **resources
    )  # type: ignore[arg-type]
    with stopping_plainly("Scoring", "No scores were written: run the same command again."):
        for row in scored.iter_rows():
            yield pd.read_parquet(io.BytesIO(row["table"]))
