"""Ray Data pipelines from stored shards to prepared inputs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import ray.data
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from mammo_ray.engine.capacity import Capacity, on_this_node
from mammo_ray.studies.preparation import Preparation

_KEPT_SHARE_OF_OBJECT_STORE = 0.4
_MOST_TASKS = 8
_BLOCK_BYTES = 4 * 2**20


def prepared_datasets(
    pictures: Mapping[Preparation, int], capacity: Capacity
) -> dict[Preparation, ray.data.Dataset]:
    """Prepared once where the given number of pictures fits in the object store, else streamed to each trial."""
    room = _KEPT_SHARE_OF_OBJECT_STORE * capacity.object_store_bytes
    datasets = {}
    for preparation, count in pictures.items():
        datasets[preparation] = _pipeline(preparation, capacity)
        needed = 2 * count * math.prod(preparation.settings.prepared_shape)
        if needed <= room:
            room -= needed
            # Data that cannot be read must fail only the fits that need it. They stream it, and say why.
            with suppress(RayError, ExecutionTimeoutError):
                datasets[preparation] = _pipeline(
                    preparation, capacity, label_selector=on_this_node()
                ).materialize()
    return datasets


def only_pictures(dataset: ray.data.Dataset, pictures: Iterable[str]) -> ray.data.Dataset:
    """Filtered on this node, so that the others never reach a worker."""
    wanted = pa.array(list(pictures))

    def kept(batch: pa.Table) -> pa.Table:
        return batch.filter(pc.is_in(batch["picture"], wanted))

    return dataset.map_batches(
        kept, batch_size=None, batch_format="pyarrow", num_cpus=0, label_selector=on_this_node()
    )


def _pipeline(preparation: Preparation, capacity: Capacity, **placement: object) -> ray.data.Dataset:
    def read(batch: pa.Table) -> Iterator[pa.Table]:
        for index in batch["id"].to_pylist():
            yield from preparation.tables(index)

    # A few long tasks: a node that offers no CPU keeps no idle process, and would start one for each shard.
    count = len(preparation.shards)
    tasks = min(max(capacity.cpus, 2), _MOST_TASKS, count)
    # `from_items` runs no task of its own, which a head without CPUs could not place.
    shards = ray.data.from_items([{"id": index} for index in range(count)], override_num_blocks=tasks)
    shards.context.target_max_block_size = _BLOCK_BYTES
    # These tasks reserve no CPU, so they cannot wait for the very workers that are waiting for them.
    return shards.map_batches(
        read,
        batch_size=None,
        batch_format="pyarrow",
        num_cpus=0,
        **placement,  # type: ignore[arg-type]
    )
