"""Ray's errors, in one line each."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from mammo_ray.errors import IncompleteRunError

_EXCEPTION_NOT_RAYS = re.compile(r"^(?!ray\.)(?:\w+\.)*[A-Z]\w+: .+", re.MULTILINE)


def cause_of(error: BaseException) -> str:
    """Ray wraps an exception in its own, with tracebacks and advice."""
    text = "".join(traceback.format_exception_only(error))
    causes = _EXCEPTION_NOT_RAYS.findall(text)
    cause = causes[-1] if causes else text.splitlines()[0]
    return re.sub(r".*mammo_ray\.errors\.\w+: ", "", cause)


@contextmanager
def stopping_plainly(work: str, remedy: str) -> Iterator[None]:
    """Turn a lost task, or Ray Data's deadline for a pipeline that stands still, into one message."""
    try:
        yield
    except ExecutionTimeoutError as error:
        cause = "it stood still, waiting for a worker or for storage"
        raise IncompleteRunError(f"{work} stopped: {cause}. {remedy}") from error
    except RayError as error:
        raise IncompleteRunError(f"{work} stopped ({cause_of(error)}). {remedy}") from error
