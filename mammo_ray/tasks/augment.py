"""Pixels on the training device: augmentation as one batched warp, and the flips over which they are scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mammo_ray.settings import Augment


@dataclass(frozen=True)
class Draws:
    """One row for each sample."""

    warps: np.ndarray
    """2 x 3 maps from output to input coordinates, in which the window runs from -1 to 1."""
    tones: np.ndarray
    """Gain and offset."""


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, the copy to a card overlaps the step before it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_grey(pixels: np.ndarray, device: torch.device) -> Tensor:
    """From prepared uint16 pictures to batch by 1 by rows by columns, in 0..1."""
    return send(pixels, device).float().div_(65535)[:, None]


def draw(settings: Augment, generators: Sequence[np.random.Generator]) -> Draws:
    uniform = np.stack([generator.uniform(-1, 1, 10) for generator in generators])
    angle, shear = np.radians(uniform[:, :2] * (settings.rotation, settings.shear)).T
    zoom = 1 + settings.zoom * uniform[:, [2, 2 if settings.keep_aspect else 3]]
    flips = np.where((uniform[:, 4:6] < 0) & (settings.flip_horizontal, settings.flip_vertical), -1, 1)
    shift = 2 * settings.shift * uniform[:, 6:8]

    # Rotation, then shear, as Keras composes them.
    turn = np.array([[np.cos(angle), -np.sin(angle + shear)], [np.sin(angle), np.cos(angle + shear)]])
    linear = turn.transpose(2, 0, 1) * (zoom * flips)[:, None, :]
    warps = np.concatenate([linear, shift[:, :, None]], axis=2)
    tones = settings.intensity * uniform[:, 8:] + (1, 0)
    return Draws(warps.astype(np.float32), tones.astype(np.float32))


def warp(grey: Tensor, warps: Tensor, shape: tuple[int, int]) -> Tensor:
    """Cut a warped window of `shape` from the middle; past the edge the nearest pixel repeats."""
    height, width = shape
    warps = warps * (width / grey.shape[-1])
    # Both axes run from -1 to 1, so in an oblong a turn would otherwise also shear.
    warps[:, 0, 1] *= height / width
    warps[:, 1, 0] *= width / height
    grid = functional.affine_grid(warps, [len(grey), 1, height, width], align_corners=False)
    return functional.grid_sample(grey, grid, padding_mode="border", align_corners=False)


def tone(pictures: Tensor, tones: Tensor) -> Tensor:
    return pictures * tones[:, 0, None, None, None] + tones[:, 1, None, None, None]


def centre_crop(grey: Tensor, shape: tuple[int, int]) -> Tensor:
    top, left = (grey.shape[-2] - shape[0]) // 2, (grey.shape[-1] - shape[1]) // 2
    return grey[..., top : top + shape[0], left : left + shape[1]]


def turned(grey: Tensor, symmetry: int) -> Tensor:
    """One of the square's eight symmetries. 0 is the picture itself, and the first 2 or 4 are flips."""
    flips = [axis for bit, axis in ((1, -1), (2, -2)) if symmetry & bit]
    flipped = grey.flip(flips) if flips else grey
    return flipped.transpose(-1, -2) if symmetry & 4 else flipped
