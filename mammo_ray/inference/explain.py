"""Grad-CAM and CBAM's spatial attention, drawn over what the network saw."""

import cv2
import numpy as np
import torch
from torch import Tensor

from mammo_ray.imaging.picture import Picture
from mammo_ray.imaging.preparation import centre_square, prepare, window_side
from mammo_ray.inference.scorer import Member, Scorer
from mammo_ray.networks.attention import SpatialAttention
from mammo_ray.networks.head import Head
from mammo_ray.settings import Input
from mammo_ray.tasks.task import NetworkParts

SIDE = 256


def saliency(model: Scorer, picture: Picture) -> dict[str, np.ndarray]:
    """Maps in 0..1 over the first network's input as it is shown, averaged over all the model's networks."""
    shown = model.network.inputs[0]
    maps: dict[str, list[np.ndarray]] = {}
    for net in (net for fold in model.network.folds for net in fold):
        own = net.backbone.input
        # A stretched breast and one in its own proportions do not lie over each other.
        if _as_shown(own).size != _as_shown(shown).size:
            continue
        scale = window_side(picture, shown) / window_side(picture, own) if shown.unit == "roi" else 1
        for name, coarse in _maps(net, model.prepared([picture], net.task)).items():
            fine = cv2.resize(
                coarse.cpu().numpy(), _as_shown(shown).shape[::-1], interpolation=cv2.INTER_CUBIC
            )
            maps.setdefault(name, []).append(fine if scale == 1 else centre_square(fine, SIDE * scale, SIDE))
    return {name: np.mean(each, axis=0).clip(0, 1) for name, each in maps.items()}


def picture_png(picture: Picture, settings: Input) -> bytes:
    return _png(_shown(picture, settings))


def explanation_png(model: Scorer, picture: Picture, with_picture: bool = True) -> bytes:
    """Side by side and titled: the picture, then each map over it."""
    grey = cv2.cvtColor(_shown(picture, model.network.inputs[0]), cv2.COLOR_GRAY2BGR)
    panels = [grey] if with_picture else []
    for name, values in saliency(model, picture).items():
        colours = cv2.applyColorMap((255 * values).astype(np.uint8), cv2.COLORMAP_INFERNO)
        opacity = 0.5 * values[..., None]
        panel = (grey * (1 - opacity) + colours * opacity).astype(np.uint8)
        panel[:20] //= 3
        cv2.putText(panel, name, (4, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255), 1, cv2.LINE_AA)
        panels.append(panel)
    return _png(np.hstack(panels))


def _maps(net: Member, grey: Tensor) -> dict[str, Tensor]:
    backbone, calls = net.backbone, []

    def watched(pictures: Tensor) -> Tensor:
        with torch.no_grad():
            calls.append(backbone.features(pictures))
        return backbone.for_head(calls[-1].requires_grad_())

    with torch.enable_grad():
        outputs = net.task.predict(NetworkParts(watched, net.head, backbone.normalise), grey, 1)
        features = calls[0]
        (gradient,) = torch.autograd.grad(net.task.log_odds(outputs).sum(), features)
    weights = backbone.as_map(gradient).mean((2, 3), keepdim=True)
    evidence = (weights * backbone.as_map(features.detach())).sum(1)[0].relu()
    maps = {"Grad-CAM: malignancy": evidence / evidence.max().clamp_min(1e-12)}
    attended = backbone.for_head(features.detach())
    for gate in net.head.attention if isinstance(net.head, Head) else ():
        if isinstance(gate, SpatialAttention):
            maps["Spatial attention"] = gate.weights(attended)[0, 0]
        attended = gate(attended)
    return maps


def _as_shown(settings: Input) -> Input:
    height, width = settings.shape
    size = SIDE if isinstance(settings.size, int) else (round(SIDE * height / width), SIDE)
    return settings.model_copy(update={"size": size, "surround": 1})


def _shown(picture: Picture, settings: Input) -> np.ndarray:
    pixels = prepare(picture, _as_shown(settings))
    low, high = np.percentile(pixels, (0.5, 99.5))
    return (255 * ((pixels - low) / max(high - low, 1)).clip(0, 1)).astype(np.uint8)


def _png(pixels: np.ndarray) -> bytes:
    return cv2.imencode(".png", pixels)[1].tobytes()
