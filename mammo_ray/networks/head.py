"""From a backbone's output to class logits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mammo_ray.networks.attention import build_attention
from mammo_ray.settings import Network


def _pyramid(features: Tensor) -> Tensor:
    # Slices, because ONNX has no adaptive pooling for sides that do not divide.
    def spans(length: int, cells: int) -> list[slice]:
        return [slice(cell * length // cells, -(-(cell + 1) * length // cells)) for cell in range(cells)]

    rows, columns = features.shape[2:]
    cells = [(down, across) for n in (1, 2, 4) for down in spans(rows, n) for across in spans(columns, n)]
    return torch.cat([features[:, :, down, across].amax((2, 3)) for down, across in cells], dim=1)


POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "average": lambda features: features.mean((2, 3)),
    "max": lambda features: features.amax((2, 3)),
    # Channels vary fastest, which is how the map already lies in memory.
    "flatten": lambda features: features.permute(0, 2, 3, 1).flatten(1),
    "pyramid": _pyramid,
}


class Head(nn.Module):
    def __init__(self, settings: Network, shape: torch.Size, classes: int) -> None:
        super().__init__()
        self.settings = settings
        self.attention = build_attention(settings, shape[0])
        self.dropout = nn.Dropout(settings.dropout)
        self.activation = nn.LeakyReLU(0.1) if settings.activation == "leaky_relu" else nn.ReLU()
        self.single_output = settings.output == "sigmoid" and classes == 2
        pooled = POOLINGS[settings.pooling](torch.empty(1, *shape)).shape[1]
        widths = [pooled, *settings.dense, 1 if self.single_output else classes]
        self.dense = nn.ModuleList(map(_Dense, widths, widths[1:]))
        if settings.zero_output:
            nn.init.zeros_(next(self.dense[-1].parameters()))

    def forward(self, features: Tensor) -> Tensor:
        vector = self.dropout(POOLINGS[self.settings.pooling](self.attention(features)))
        for layer in self.dense[:-1]:
            vector = self.activation(layer(vector))
        logits = self.dense[-1](vector)
        # A softmax over (0, z) is the sigmoid of z, so one loss serves both kinds of output.
        return functional.pad(logits, (1, 0)) if self.single_output else logits


class _Dense(nn.Linear):
    def reset_parameters(self) -> None:
        # Keras's start, which both papers used. Torch's random biases can silence a narrow ReLU layer.
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)
