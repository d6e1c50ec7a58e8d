"""Whether torch can really train on this machine's GPU."""

import warnings
from functools import cache

import torch

_REMEDY = (
    "PyPI's torch needs NVIDIA's driver 580 or later and a card of compute capability 7.5 or more, such as a "
    "T4. A container must also be given the card: see docs/cluster.md."
)


@cache
def card_problem() -> str | None:
    """The cause and the remedy, or None where a convolution runs forwards and backwards on the card."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA, and only NVIDIA cards are supported."
    try:
        # An unsupported card passes `torch.cuda.is_available`, and fails only when a kernel starts.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            kernel = torch.ones(1, 1, 3, 3, device="cuda", requires_grad=True)
            torch.conv2d(torch.ones(1, 1, 8, 8, device="cuda"), kernel).sum().backward()
            torch.cuda.synchronize()
    except RuntimeError as error:
        return f"{str(error).splitlines()[0].split('. ')[0].rstrip('.')}. {_REMEDY}"
    return None
