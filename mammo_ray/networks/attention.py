"""The convolutional block attention module (CBAM) and its two halves."""

import torch
from torch import Tensor, nn

from mammo_ray.settings import Network


class Gate(nn.Module):
    """Scales a map, batch by channels by rows by columns, by weights in 0..1 computed from it."""

    def weights(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return features * self.weights(features)


class ChannelAttention(Gate):
    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = max(1, channels // reduction)
        self.mlp = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))

    def weights(self, features: Tensor) -> Tensor:
        summed = self.mlp(features.mean((2, 3))) + self.mlp(features.amax((2, 3)))
        return summed.sigmoid()[:, :, None, None]


class SpatialAttention(Gate):
    """Unlike timm's, it has no normalisation layer, as in the paper."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, kernel_size=7, padding=3)

    def weights(self, features: Tensor) -> Tensor:
        return self.conv(torch.stack([features.mean(1), features.amax(1)], dim=1)).sigmoid()


def build_attention(settings: Network, channels: int) -> nn.Sequential:
    gates: list[Gate] = []
    if settings.attention in ("channel", "both"):
        gates.append(ChannelAttention(channels, settings.attention_reduction))
    if settings.attention in ("spatial", "both"):
        gates.append(SpatialAttention())
    return nn.Sequential(*gates)
