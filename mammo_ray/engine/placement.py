"""How many fits run at once, and what each worker asks for."""

from dataclasses import dataclass

from mammo_ray.engine.capacity import Capacity
from mammo_ray.errors import UserError
from mammo_ray.settings import Resources

# Small batches use a few cores well and many badly, and each further fit costs memory or money.
_DEFAULT_FITS = 4
_THREADS_BESIDE_A_GPU = 2


@dataclass(frozen=True)
class Placement:
    gpu: bool
    threads: int
    per_worker: dict[str, float]
    concurrent: int

    def __str__(self) -> str:
        each = f"{self.per_worker['GPU']:g} GPU" if self.gpu else f"{self.threads} CPU thread(s)"
        return f"{self.concurrent} at a time, {each} for each worker"


def wants_gpu(resources: Resources, capacity: Capacity) -> bool:
    if resources.device == "gpu" and not capacity.gpus:
        where = "this machine has none" if capacity.embedded else "the cluster has none and cannot add any"
        raise UserError(f"resources.device is gpu, but {where}. Use --set resources.device=cpu.")
    return resources.device != "cpu" and capacity.gpus > 0


def place(resources: Resources, capacity: Capacity, width: int) -> Placement:
    """`width` is how many trials the whole study could run side by side, finished ones included.

    The thread count changes rounding, so it must not depend on how much of the study is left.
    """
    workers = resources.workers
    gpu = wants_gpu(resources, capacity)
    largest = max(machine.cpus for machine in capacity.machines)
    if gpu:
        threads = resources.threads or _THREADS_BESIDE_A_GPU
        # Ray counts resources in ten-thousandths, and the shares must not add up to more than the card.
        per_worker = {"CPU": 0.0, "GPU": (10_000 // resources.fits_per_gpu) / 10_000}
        room = capacity.gpus * resources.fits_per_gpu // workers
    else:
        fits = min(resources.max_concurrent_fits or _DEFAULT_FITS, _DEFAULT_FITS, width)
        threads = resources.threads or max(1, min(largest, capacity.cpus // (fits * workers)))
        # One machine may be oversubscribed by a single fit: slow, but it ends.
        cpus = min(threads, largest / workers if len(capacity.machines) == 1 else largest)
        per_worker = {"CPU": float(cpus if cpus < 1 else int(cpus))}
        room = sum(int(machine.cpus / per_worker["CPU"]) for machine in capacity.machines) // workers if cpus else 0
    if not room:
        has = f"{capacity.gpus} GPUs" if gpu else f"{capacity.cpus} CPUs"
        raise UserError(f"A fit needs {workers} workers, but there can be only {has}. Lower resources.workers.")
    limit = resources.max_concurrent_fits or (_DEFAULT_FITS if capacity.autoscaling or not gpu else room)
    return Placement(gpu, threads, per_worker, min(room, limit))
