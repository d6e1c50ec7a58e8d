"""Augmentation as one batched warp on the training device."""

from dataclasses import dataclass

import numpy as np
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


def draw(settings: Augment, keys: np.ndarray, seed: int, round_: int) -> Draws:
    """A sample's draws depend on its key, not on its batch or worker."""
    uniform = np.stack(
        [np.random.default_rng([seed, round_, key]).uniform(-1, 1, 10) for key in keys.tolist()]
    )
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
