"""How a Ray Data pipeline fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from mammo_ray.errors import IncompleteRunError


@contextmanager
def stopping_plainly(work: str, remedy: str) -> Iterator[None]:
    """Turn a lost task, or Ray Data's deadline for a pipeline that stands still, into one message."""
    try:
        yield
    except ExecutionTimeoutError as error:
        cause = "it stood still, waiting for a worker or for storage"
        raise IncompleteRunError(f"{work} stopped: {cause}. {remedy}") from error
    except RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise IncompleteRunError(f"{work} stopped ({cause}). {remedy}") from error
