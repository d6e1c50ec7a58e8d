"""A backbone with its head, and the views over which a picture is scored."""

import safetensors.torch
import torch
from torch import Tensor, nn

from mammo_ray.networks.backbone import Backbone
from mammo_ray.networks.head import Head


def to_grey(pixels: Tensor) -> Tensor:
    """From prepared uint16 pictures to batch by 1 by rows by columns, in 0..1."""
    return pixels.float().div_(65535)[:, None]


def centre_crop(grey: Tensor, shape: tuple[int, int]) -> Tensor:
    top, left = (grey.shape[-2] - shape[0]) // 2, (grey.shape[-1] - shape[1]) // 2
    return grey[..., top : top + shape[0], left : left + shape[1]]


def turned(grey: Tensor, view: int) -> Tensor:
    """One of the square's eight symmetries. 0 is the picture itself, and the first 2 or 4 are flips."""
    flips = [axis for bit, axis in ((1, -1), (2, -2)) if view & bit]
    flipped = grey.flip(flips) if flips else grey
    return flipped.transpose(-1, -2) if view & 4 else flipped


def scoring_view(backbone: Backbone, grey: Tensor, view: int) -> Tensor:
    return backbone.normalise(turned(centre_crop(grey, backbone.source.shape), view))


def log_odds(logits: Tensor) -> Tensor:
    """Of malignancy."""
    return logits[:, 1] - logits[:, 0]


class Classifier(nn.Module):
    """Prepared pictures in 0..1 to logits, averaged over `views`."""

    def __init__(self, backbone: Backbone, head: Head, views: int) -> None:
        super().__init__()
        self.backbone, self.head, self.views = backbone, head, views

    def forward(self, grey: Tensor) -> Tensor:
        views = torch.cat([scoring_view(self.backbone, grey, view) for view in range(self.views)])
        return self.head(self.backbone(views)).unflatten(0, (self.views, -1)).mean(0)


def dump_weights(module: nn.Module) -> bytes:
    return safetensors.torch.save(
        {name: value.cpu().contiguous() for name, value in module.state_dict().items()}
    )


def load_weights(module: nn.Module, data: bytes) -> None:
    module.load_state_dict(safetensors.torch.load(data))
