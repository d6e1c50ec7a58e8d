"""Ray's errors, in one line each, and which of them no retry can mend."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError
from ray.train import UserCallback

from mammo_ray.errors import DamagedFileError, IncompleteRunError, NoRoomError

OUT_OF_MEMORY = "the GPU ran out of memory"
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


class StopWhenHopeless(UserCallback):
    """A second try mends neither a full card or disk nor a damaged file. A callback's error stops the retries.

    Train's controller imports this module, which must therefore not import torch.
    """

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        for error in worker_exceptions.values():
            if any(
                words in str(error) for words in (OUT_OF_MEMORY, NoRoomError.WORDS, DamagedFileError.WORDS)
            ):
                raise RuntimeError(cause_of(error))
