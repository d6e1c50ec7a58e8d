"""How many fits run at once, and what each worker asks for."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mammo_ray.engine.capacity import Capacity
from mammo_ray.errors import UserError
from mammo_ray.settings import Resources
from mammo_ray.studies.plan import Plan
from mammo_ray.studies.state import Trial, sharing_key

# Small batches use a few cores well and many badly, and each further fit costs memory or money.
_DEFAULT_FITS = 4
_THREADS_BESIDE_A_GPU = 2
_MOST_USEFUL_THREADS = 16
_BYTES_FOR_A_FIT, _BYTES_FOR_THE_REST = 4 * 2**30, 2 * 2**30


@dataclass(frozen=True)
class Placement:
    gpu: bool
    threads: int
    per_worker: dict[str, float]
    concurrent: int
    slots_by_trial: Mapping[Any, int] = field(default_factory=dict)
    """By `sharing_key`, the trials that take several of the `concurrent` places."""

    def slots(self, trial: Trial) -> int:
        return self.slots_by_trial.get(sharing_key(trial.fits[0]), 1)

    def of(self, trial: Trial) -> "Placement":
        slots = self.slots(trial)
        per_worker = {name: slots * amount for name, amount in self.per_worker.items()}
        return replace(self, threads=slots * self.threads, per_worker=per_worker)

    @property
    def request(self) -> str:
        """What each worker asks Ray for, in words."""
        return ", ".join(f"{amount:g} {name}" for name, amount in self.per_worker.items() if amount)

    def __str__(self) -> str:
        each = f"{self.per_worker['GPU']:g} GPU" if self.gpu else f"{self.threads} CPU thread(s)"
        return f"{self.concurrent} at a time, {each} for each worker"


def wants_gpu(resources: Resources, capacity: Capacity) -> bool:
    if resources.device == "gpu" and not capacity.gpus:
        where = "this machine has none" if capacity.embedded else "the cluster has none and cannot add any"
        raise UserError(f"resources.device is gpu, but {where}. Use --set resources.device=cpu.")
    return resources.device != "cpu" and capacity.gpus > 0


def choose_placement(resources: Resources, capacity: Capacity, width: int) -> Placement:
    """`width` is how many trials the whole study could run side by side, finished ones included.

    The thread count changes rounding, so it must not depend on how much of the study is left.
    """
    workers = resources.workers
    gpu = wants_gpu(resources, capacity)
    largest = max(machine.cpus for machine in capacity.machines)
    if not (gpu or largest):
        raise UserError(
            "The cluster has no CPU for a fit and cannot add any. Start a worker node that has some."
        )
    limit = resources.max_concurrent_fits or _default_limit(capacity, gpu)
    if gpu:
        threads = resources.threads or _THREADS_BESIDE_A_GPU
        # Ray counts resources in ten-thousandths, and the shares must not add up to more than the card.
        per_worker = {"CPU": 0.0, "GPU": (10_000 // resources.fits_per_gpu) / 10_000}
        room = capacity.gpus * resources.fits_per_gpu // workers
    else:
        fits = min(limit, _DEFAULT_FITS, width)
        threads = resources.threads or max(1, min(largest, capacity.cpus // (fits * workers)))
        # A fit reserves fewer CPUs than it has threads where only that lets it start: slow, but it ends.
        alone = len(capacity.machines) == 1
        shares = [*range(min(threads, largest), 0, -1), *([largest / workers] if alone else [])]
        cpus = next((share for share in shares if _workers_that_fit(capacity, share) >= workers), 1)
        per_worker = {"CPU": float(cpus)}
        room = _workers_that_fit(capacity, cpus) // workers
    if not room:
        has = f"{capacity.gpus} GPUs" if gpu else f"{capacity.cpus} CPUs"
        raise UserError(
            f"A fit needs {workers} workers, but there can be only {has}. Lower resources.workers."
        )
    return Placement(gpu, threads, per_worker, min(room, limit))


def without_idle_cores(placement: Placement, plan: Plan, capacity: Capacity) -> Placement:
    """On one machine, give a shared stage or a fifth fold the cores that would idle beside it.

    It follows from the plan, not from what is running, so that a resumed fit keeps its threads.
    """
    resources, searching = plan.study.resources, any(member.rungs for member in plan.members)
    if placement.gpu or len(capacity.machines) > 1 or resources.threads or resources.workers > 1 or searching:
        return placement
    fits = plan.fits.values()
    slots_by_trial: dict[Any, int] = {}
    for shared in (True, False):
        trials = list(dict.fromkeys(sharing_key(fit) for fit in fits if (fit.fold is None) == shared))
        if odd := len(trials) % placement.concurrent:
            slots = min(placement.concurrent // odd, max(1, _MOST_USEFUL_THREADS // placement.threads))
            slots_by_trial |= dict.fromkeys(trials[-odd:], slots)
    return replace(placement, slots_by_trial=slots_by_trial)


def _default_limit(capacity: Capacity, gpu: bool) -> int:
    if gpu and not capacity.autoscaling:
        return sys.maxsize
    if capacity.memory_bytes is None:
        return _DEFAULT_FITS
    return max(1, min(_DEFAULT_FITS, (capacity.memory_bytes - _BYTES_FOR_THE_REST) // _BYTES_FOR_A_FIT))


def _workers_that_fit(capacity: Capacity, cpus: float) -> int:
    return sum(int(machine.cpus / cpus) for machine in capacity.machines)
