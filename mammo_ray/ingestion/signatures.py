"""A 128-byte signature by which a picture is recognised after re-encoding, resizing or mirroring.

Mammograms share their outline and shading, so the signature is taken from the fine texture within the
tissue. It keeps only the signs of random projections of that texture: no picture can be drawn from it.
"""

import hashlib

import cv2
import numpy as np

SIGNATURE_BYTES = 128

_GRID = 64
_LEAST_TISSUE_CELLS = 200


def signature_of(levels: np.ndarray) -> bytes:
    """Of uint16 pixels. A picture without texture matches only its exact copies."""
    # OpenCV rounds to the input's type, and 16 bits are ample for these averages.
    grid = cv2.resize(levels, (_GRID + 2, _GRID + 2), interpolation=cv2.INTER_AREA).astype(float)
    if grid[:, _GRID // 2 + 1 :].sum() > 1.1 * grid[:, : _GRID // 2 + 1].sum():
        grid = grid[:, ::-1]
    texture = np.diff(np.diff(grid, 2, axis=0), 2, axis=1) / 6
    air, dense = np.percentile(grid, (5, 95))
    darkest = np.lib.stride_tricks.sliding_window_view(grid, (3, 3)).min(axis=(2, 3))
    # A picture that shows no air is all tissue.
    tissue = darkest > (air + 0.15 * (dense - air) if air < 0.6 * dense else -1)
    strength = np.median(np.abs(texture[tissue])) if tissue.sum() >= _LEAST_TISSUE_CELLS else 0
    # Rounding a smooth picture to 8 bits leaves about this much, the same in every picture of that shape.
    rounding = 257 * max(0.02, 0.3 * _GRID / np.sqrt(levels.size))
    if strength <= rounding:
        return hashlib.shake_128(np.ascontiguousarray(levels).data).digest(SIGNATURE_BYTES)
    # Clipping keeps a few strong edges from outvoting the rest.
    votes = np.clip(texture / strength, -1, 1) * tissue
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"mammo-ray").digest(_GRID * _GRID // 8), np.uint8))
    scramble = bits.view(np.int8).reshape(_GRID, _GRID) * 2 - 1
    return np.packbits(cv2.dct(votes * scramble)[1::2, 1::2] > 0).tobytes()
