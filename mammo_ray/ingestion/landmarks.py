"""Landmarks by which a picture is recognised after trimming, turning, flipping, padding, resizing or inverting.

A landmark is a place in the tissue and 128 signs of random projections of the SIFT descriptor there. A picture
has about 96 of them, from which it cannot be drawn.
"""

import hashlib
from functools import cache

import cv2
import numpy as np

from mammo_ray.datasets.copies import LANDMARK
from mammo_ray.imaging.tissue import Tissue

_MOST = 96
_SIDE = 120
# The tissue's standard deviation along any direction, in pixels, once it is made round.
_SPREAD = 27


def landmarks_of(tissue: Tissue) -> bytes:
    """Empty for a picture without texture."""
    texture, mask = _texture(tissue)
    sift = cv2.SIFT.create(_MOST, contrastThreshold=0.01, enable_precise_upscale=True)
    # SIFT picks its strongest places before it applies the mask, so the texture is flat outside it.
    points, descriptors = sift.detectAndCompute(texture, mask) if mask.any() else ((), None)
    if descriptors is None or len(points) < 2:
        return b""
    landmarks = np.empty(len(points), LANDMARK)
    landmarks["xy"] = np.rint([point.pt for point in points])
    landmarks["code"] = _codes(descriptors)
    return landmarks.tobytes()


def _texture(tissue: Tissue) -> tuple[np.ndarray, np.ndarray]:
    """The tissue's detail, and where it is sound. Making the tissue round undoes stretching and padding."""
    grey: np.ndarray = tissue.small.astype(np.float32)
    breast = tissue.breast
    # Without the faint rim, whose extent changes with the film's fog and with compression.
    if not breast.all():
        breast = breast & (grey > tissue.air_level + 0.3 * (np.median(grey[breast > 0]) - tissue.air_level))
    moments = cv2.moments(breast, binaryImage=True)
    if moments["m00"] < 64:
        return np.zeros((2, 1, 1), np.uint8)  # type: ignore[return-value]
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    variances, axes = np.linalg.eigh(covariance / moments["m00"])
    linear = axes * (_SPREAD / np.sqrt(variances + 1)) @ axes.T
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    warp = np.column_stack([linear, _SIDE / 2 - linear @ centre])

    # The warp does not average, so what it shrinks is blurred first.
    blur = 0.5 * np.sqrt(np.maximum(1 / (linear**2).sum(axis=0) - 1, 0.01))
    grey = cv2.GaussianBlur(grey, (0, 0), blur[0], sigmaY=blur[1])
    grey = cv2.warpAffine(grey, warp, (_SIDE, _SIDE), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    # Outlines are left out, because all breasts share them.
    mask = cv2.erode(cv2.warpAffine(breast, warp, (_SIDE, _SIDE)), np.ones((5, 5), np.uint8))
    weight = mask.astype(np.float32)
    detail = (grey - _local_mean(grey, weight, 3.5)) * weight
    # The floor keeps the rounding of a smooth picture from counting as texture.
    strength = np.sqrt((detail**2).sum() / max(weight.sum(), 1)) + 257 * 0.5
    texture = np.clip(128 + 50 * detail / strength, 0, 255).astype(np.uint8)
    return texture, cv2.erode(mask, np.ones((5, 5), np.uint8))


def _local_mean(values: np.ndarray, weight: np.ndarray, sigma: float) -> np.ndarray:
    total = cv2.GaussianBlur(values * weight, (0, 0), sigma)
    return total / (cv2.GaussianBlur(weight, (0, 0), sigma) + 1e-6)


def _codes(descriptors: np.ndarray) -> np.ndarray:
    """The same for a landmark's mirror image and its negative."""
    values = np.sqrt(descriptors / np.maximum(descriptors.sum(axis=1, keepdims=True), 1)) @ _projections()
    plain, mirror_odd, negative_odd, both_odd = np.split(values, 4, axis=1)
    mirror, negative = np.sign(mirror_odd[:, :1]), np.sign(negative_odd[:, :1])
    parts = [plain - np.median(plain, axis=0), mirror * mirror_odd, negative * negative_odd]
    signs = np.stack([*parts, mirror * negative * both_odd], axis=2).reshape(len(values), -1) > 0
    return np.packbits(signs, axis=1)


@cache
def _projections() -> np.ndarray:
    """Four blocks of columns. A mirror image or a negative changes at most the sign of a whole block."""
    noise = np.frombuffer(hashlib.shake_128(b"mammo-ray landmarks").digest(128 * 128), np.int8)
    blocks = []
    for block, (mirror, negative) in zip(
        noise.astype(float).reshape(4, 32, 4, 4, 8), ((1, 1), (-1, 1), (1, -1), (-1, -1)), strict=True
    ):
        # A descriptor is 4 x 4 cells of 8 directions, counted from the landmark's own direction. A mirror
        # reverses the rows and the directions. A negative turns the landmark, and so the cells, half round.
        block = block + mirror * np.roll(block[:, ::-1, :, ::-1], 1, axis=3)
        blocks.append((block + negative * block[:, ::-1, ::-1]).reshape(32, -1))
    return np.concatenate(blocks).T
