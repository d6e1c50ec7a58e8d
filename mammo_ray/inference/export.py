"""A model as one ONNX graph, with its preparation described beside it."""

import copy
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from mammo_ray.errors import UserError
from mammo_ray.inference.card import describe_preparation
from mammo_ray.inference.scorer import Scorer
from mammo_ray.storage import Location

_AGREEMENT = 1e-3


def export_onnx(model: Scorer, target: Location) -> list[Location]:
    """Gives the files written. Nothing is written unless ONNX Runtime reproduces PyTorch's scores."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise UserError("Export needs the `onnx` extra: pip install onnx onnxscript onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    network = model.network if model.compute.device.type == "cpu" else copy.deepcopy(model.network).cpu()
    names = ["pixels"] if len(network.inputs) == 1 else [f"pixels_{n}" for n in range(len(network.inputs))]
    generator = torch.Generator().manual_seed(0)
    greys = [torch.rand(3, 1, *each.prepared_shape, generator=generator) for each in network.inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, target.name)
        batch = torch.export.Dim("batch")
        torch.onnx.export(
            network,
            tuple(grey[:2] for grey in greys),
            path,
            input_names=names,
            output_names=["score"],
            dynamic_shapes=(tuple({0: batch} for _ in greys),),
            external_data=False,  # Torch still moves the weights out of a graph too large for one file.
            verbose=False,
        )
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        (scores,) = session.run(None, {name: grey.numpy() for name, grey in zip(names, greys, strict=True)})
        if (gap := np.abs(scores - network(*greys).numpy()).max()) > _AGREEMENT:
            raise RuntimeError(
                f"The exported graph differs from the model by {gap:.2g}; nothing was written."
            )
        path.with_name(f"{target.name}.json").write_text(json.dumps(_description(model, names), indent=1))
        written = {target.parent / file.name: file for file in sorted(Path(folder).iterdir())}
        for location, file in written.items():
            location.write_bytes(file.read_bytes())
    return list(written)


def _description(model: Scorer, names: list[str]) -> dict:
    return {
        "notice": "Research software, not a medical device.",
        "inputs": {
            name: {
                "shape": ["batch", 1, *settings.prepared_shape],
                "type": "float32",
                "preparation": describe_preparation(settings),
                "settings": settings.model_dump(mode="json"),
            }
            for name, settings in zip(names, model.network.inputs, strict=True)
        },
        "output": "score: the calibrated probability of malignancy. Normalisation and flips are in the graph.",
        "threshold": model.record.threshold,
        "lesion_threshold": model.record.lesion_threshold,
    }
