"""Weights as files: our own, and the checkpoints that users bring."""

import argparse
import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from mammo_ray.errors import UserError

# Training scripts store these beside the weights. Loading them runs none of the file's code.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    (np.float64().__reduce__()[0], "numpy.core.multiarray.scalar"),
    np.float64().__reduce__()[0],
]


def dump_weights(module: nn.Module) -> bytes:
    # Cloned, because safetensors refuses tensors that share their memory, as tied weights do.
    tensors = module.state_dict().items()
    return safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors})


def load_weights(module: nn.Module, data: bytes) -> None:
    module.load_state_dict(safetensors.torch.load(data))


def load_checkpoint(network: nn.Module, data: bytes, file: str, prefix: str | None) -> None:
    """Fills every tensor of `network` from under one prefix of the checkpoint, or refuses."""
    held = dict(_flattened(_parsed(data, file), ""))
    wanted = {name: value for name, value in network.state_dict().items() if not _is_counter(name)}
    prefixes = {key.removesuffix(name) for key in held for name in wanted if f".{key}".endswith(f".{name}")}
    if prefix is not None:
        prefixes = {f"{prefix.rstrip('.')}." if prefix else ""}
    by_fit = sorted(prefixes or [""], key=lambda each: (-sum(each + name in held for name in wanted), each))
    whole = [each for each in by_fit if not _mismatches(wanted, held, each)]
    if not whole:
        under = f" under the prefix {by_fit[0]!r}" if by_fit[0] else ""
        raise UserError(
            f"The weights {file} do not fit the network{under}: {'; '.join(_mismatches(wanted, held, by_fit[0]))}. "
            "Set network.backbone to the network that they were trained as."
        )
    if any(
        not torch.equal(held[whole[0] + name], held[other + name]) for other in whole[1:] for name in wanted
    ):
        raise UserError(
            f"The weights {file} hold the network several times, under {' and '.join(map(repr, whole))}. "
            "Choose one with network.weights_prefix."
        )
    network.load_state_dict({name: held[whole[0] + name] for name in wanted}, strict=False)


def _parsed(data: bytes, file: str) -> Any:
    try:
        # A safetensors file opens with the length of its JSON header.
        if data[8:9] == b"{":
            return safetensors.torch.load(data)
        with torch.serialization.safe_globals(_HARMLESS):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, LookupError) as error:
        raise UserError(
            f"The weights {file} are damaged, or hold Python objects that cannot be loaded without running code. "
            "If you trust the file, load it yourself and save only its state_dict."
        ) from error


def _flattened(node: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield path.removesuffix("."), node
    elif isinstance(node, Mapping):
        for key, inner in node.items():
            yield from _flattened(inner, f"{path}{key}.")


def _mismatches(wanted: dict[str, Tensor], held: dict[str, Tensor], prefix: str) -> list[str]:
    found = {key.removeprefix(prefix): value for key, value in held.items() if key.startswith(prefix)}
    # A classifier's tensors may be left over, but not further blocks of a deeper network.
    stages = {name.split(".")[0] for name in wanted} - {"head", "classifier", "fc"}
    faults = {
        "missing": [name for name in wanted if name not in found],
        "of another shape": [
            name for name in wanted if name in found and found[name].shape != wanted[name].shape
        ],
        "left over": [
            n for n in found if n not in wanted and n.split(".")[0] in stages and not _is_counter(n)
        ],
    }
    return [
        f"{len(names)} {fault} ({', '.join(names[:5])}{', ...' * (len(names) > 5)})"
        for fault, names in faults.items()
        if names
    ]


def _is_counter(name: str) -> bool:
    return name.endswith("num_batches_tracked")
