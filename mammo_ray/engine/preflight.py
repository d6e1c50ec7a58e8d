"""Trying one worker before the first fit, so that a mistake in a cluster costs a minute of one node."""

import sys
from dataclasses import replace

import ray
from ray.exceptions import GetTimeoutError

from mammo_ray.engine.capacity import Capacity
from mammo_ray.engine.failures import stopping_plainly
from mammo_ray.engine.placement import Placement, wants_gpu
from mammo_ray.errors import IncompleteRunError, UserError
from mammo_ray.settings import Resources
from mammo_ray.storage import Location


def without_unusable_cards(capacity: Capacity, resources: Resources) -> Capacity:
    """For a run on this machine. Ray also counts cards that torch cannot use, such as an Apple chip."""
    if not wants_gpu(resources, capacity) or not (problem := _card_problem()):
        return capacity
    if resources.device == "gpu":
        raise UserError(f"resources.device is gpu, but torch cannot use this machine's card: {problem}")
    print(f"Training on the CPU, because torch cannot use this machine's card: {problem}", file=sys.stderr)
    return replace(capacity, machines=tuple(replace(machine, gpus=0) for machine in capacity.machines))


def try_one_worker(placement: Placement, run: Location, wait_minutes: float) -> None:
    """It asks for what a fit's worker will, so the node that the autoscaler adds for it serves the first fit."""
    print(f"Checking one worker with {placement.request}.", file=sys.stderr)
    asked = placement.per_worker
    check = ray.remote(_worker_problem).options(num_cpus=asked["CPU"], num_gpus=asked.get("GPU", 0))
    answer = check.remote(placement.gpu, run)
    with stopping_plainly("The check of a worker", "Run the same command again."):
        try:
            problem = ray.get(answer, timeout=60 * wait_minutes)
        except GetTimeoutError:
            ray.cancel(answer, force=True)
            raise IncompleteRunError(
                f"Gave up after {wait_minutes:g} minutes waiting for a worker with {placement.request}. Check "
                "your quota and the autoscaler's log, or raise resources.wait_minutes."
            ) from None
    if problem:
        raise UserError(f"No fit was started, because the worker {problem}")


def _worker_problem(gpu: bool, run: Location) -> str | None:
    node = ray.util.get_node_ip_address()
    if gpu and (problem := _card_problem()):
        return f"{node} cannot use its card: {problem} To train without it, --set resources.device=cpu."
    try:
        run.require_writable()
    except UserError as error:
        return f"{node} cannot store its results. {error}"
    return None


def _card_problem() -> str | None:
    # Here, so that the check of a CPU worker does not wait for torch's import.
    from mammo_ray.training.cards import card_problem

    return card_problem()
