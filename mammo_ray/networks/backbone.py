"""One interface over timm's backbones, for grey pictures."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from mammo_ray.errors import UserError
from mammo_ray.settings import Input, Network


class Backbone(nn.Module):
    """Maps normalised pictures to batch by channels by rows by columns; 1 x 1 where the head only averages."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Network, source: Input, download: bool = False) -> None:
        super().__init__()
        self.settings = settings
        self.source = source
        self.model: Any = timm.create_model(
            settings.backbone, pretrained=download, num_classes=0, **_options(settings, source.shape)
        )
        if getattr(self.model, "global_pool", None) == "token":
            # Averaging the patches, not reading the class token, gives Grad-CAM a map to work on.
            self.model.global_pool = "avg"  # type: ignore[assignment]
        config: Any = self.model.pretrained_cfg
        for name in ("mean", "std"):
            values = torch.tensor(config[name], device="cpu").view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        self.requires_grad_(not settings.frozen)
        if settings.frozen_layers:
            self._freeze_first(settings.frozen_layers)

    def _freeze_first(self, count: int) -> None:
        layers = timm.models.group_parameters(self.model, self.model.group_matcher(), return_values=True)
        if count >= len(layers):
            raise UserError(
                f"network.frozen_layers is {count}, but {self.settings.backbone} has {len(layers)} layers. "
                "Lower it, or use network.frozen."
            )
        for layer in sorted(layers)[:count]:
            for weight in layers[layer]:
                weight.requires_grad_(False)

    def normalise(self, grey: Tensor) -> Tensor:
        """From one channel in 0..1 to the three that the weights expect."""
        if self.source.normalise == "imagenet":
            return (grey - self.mean) / self.std
        centred = grey - grey.mean((1, 2, 3), keepdim=True)
        deviation = centred.square().mean((1, 2, 3), keepdim=True).sqrt()
        return (centred / (deviation + 1e-4)).expand(-1, 3, -1, -1)

    def features(self, pictures: Tensor) -> Tensor:
        """The last layer with a place for each part of the picture, laid out as the model likes it."""
        return self.model.forward_features(pictures.contiguous(memory_format=torch.channels_last))

    def as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            patches = features[:, getattr(self.model, "num_prefix_tokens", 0) :]
            height, width = self.source.shape
            rows = round((patches.shape[1] * height / width) ** 0.5)
            return patches.unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
        channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return features.permute(0, 3, 1, 2) if channels_last else features

    def for_head(self, features: Tensor) -> Tensor:
        if self.settings.needs_map:
            return self.as_map(features).float()
        # The model's own pooling, because some follow it with a pretrained norm.
        return self.model.forward_head(features, pre_logits=True).float()[:, :, None, None]

    def forward(self, pictures: Tensor) -> Tensor:
        return self.for_head(self.features(pictures))

    def output_shape(self) -> torch.Size:
        was_training = self.training
        blank = torch.zeros(1, 3, *self.source.shape)
        with torch.no_grad():
            shape = self.eval()(blank).shape[1:]
        self.train(was_training)
        return shape

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.modules())

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode and not self.settings.fixed_backbone)
        if not self.settings.updates_batch_norm:
            for module in self.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self


def _options(settings: Network, shape: tuple[int, int]) -> dict[str, Any]:
    if not timm.is_model(settings.backbone):
        raise UserError(f"timm has no model {settings.backbone!r}. `timm.list_pretrained()` gives the names.")
    options: dict[str, Any] = {"drop_path_rate": settings.drop_path} if settings.drop_path else {}
    if timm.models.get_pretrained_cfg_value(settings.backbone, "fixed_input_size"):
        options["img_size"] = shape
    return options
