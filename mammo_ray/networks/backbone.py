"""One interface over timm's backbones and users' own, for grey pictures."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from mammo_ray.errors import UserError
from mammo_ray.plugins import Plugin, offering
from mammo_ray.settings import Input, Network


class Backbone(nn.Module):
    """Maps normalised pictures to batch by channels by rows by columns; 1 x 1 where the head only averages."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, settings: Network, input: Input, plugins: Sequence[Plugin] = (), download: bool = False
    ) -> None:
        super().__init__()
        self.settings, self.input = settings, input
        if plugin := offering(plugins, "network", settings.backbone):
            self.model: Any = _plugged_in(plugin, settings)
        else:
            options = _options(settings, input.shape)
            self.model = timm.create_model(settings.backbone, pretrained=download, num_classes=0, **options)
        self.of_timm = hasattr(self.model, "forward_features") and hasattr(self.model, "forward_head")
        if getattr(self.model, "global_pool", None) == "token":
            # Averaging the patches, not reading the class token, gives Grad-CAM a map to work on.
            self.model.global_pool = "avg"
        config = getattr(self.model, "pretrained_cfg", {})
        for name, imagenets in (("mean", IMAGENET_DEFAULT_MEAN), ("std", IMAGENET_DEFAULT_STD)):
            values = torch.tensor(config.get(name, imagenets), device="cpu").view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        if settings.frozen:
            self.requires_grad_(False)
        if settings.frozen_layers:
            self._freeze_first(settings.frozen_layers)

    def _freeze_first(self, count: int) -> None:
        if self.of_timm:
            layers = timm.models.group_parameters(self.model, self.model.group_matcher(), return_values=True)
        else:
            layers = dict(
                enumerate(filter(None, (list(child.parameters()) for child in self.model.children())))
            )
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
        if self.input.normalise == "imagenet":
            return (grey - self.mean) / self.std
        centred = grey - grey.mean((1, 2, 3), keepdim=True)
        deviation = centred.square().mean((1, 2, 3), keepdim=True).sqrt()
        return (centred / (deviation + 1e-4)).expand(-1, 3, -1, -1)

    def features(self, pictures: Tensor) -> Tensor:
        """The last layer with a place for each part of the picture, laid out as the model likes it."""
        if self.of_timm:
            return self.model.forward_features(pictures.contiguous(memory_format=torch.channels_last))
        features = self.model(pictures)
        return features[:, :, None, None] if features.ndim == 2 else features

    def as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            patches = features[:, getattr(self.model, "num_prefix_tokens", 0) :]
            height, width = self.input.shape
            rows = round((patches.shape[1] * height / width) ** 0.5)
            return patches.unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
        channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        return features.permute(0, 3, 1, 2) if channels_last else features

    def for_head(self, features: Tensor) -> Tensor:
        if self.settings.needs_map:
            return self.as_map(features).float()
        if not self.of_timm:
            return self.as_map(features).float().mean((2, 3), keepdim=True)
        # The model's own pooling, because some follow it with a pretrained norm.
        return self.model.forward_head(features, pre_logits=True).float()[:, :, None, None]

    def forward(self, pictures: Tensor) -> Tensor:
        return self.for_head(self.features(pictures))

    def output_shape(self) -> torch.Size:
        was_training = self.training
        blank = torch.zeros(1, 3, *self.input.shape)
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


def _plugged_in(plugin: Plugin, settings: Network) -> nn.Module:
    if settings.drop_path:
        raise UserError(
            f"network.drop_path cannot reach the plug-in's network {settings.backbone}. Set it to 0."
        )
    return plugin.offers("network")[settings.backbone]()


def _options(settings: Network, shape: tuple[int, int]) -> dict[str, Any]:
    if not timm.is_model(settings.backbone):
        raise UserError(
            f"timm has no model {settings.backbone!r}. `timm.list_pretrained()` gives the names. "
            "For a network of your own, list its file under `plugins`."
        )
    options: dict[str, Any] = {"drop_path_rate": settings.drop_path} if settings.drop_path else {}
    if timm.models.get_pretrained_cfg_value(settings.backbone, "fixed_input_size"):
        options["img_size"] = shape
    return options
