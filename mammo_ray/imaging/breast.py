"""The stored picture of a whole breast."""

import cv2
import numpy as np

from mammo_ray.imaging.picture import Frame, Picture
from mammo_ray.imaging.resizing import resize
from mammo_ray.imaging.tissue import Tissue, find_tissue

FINEST_MM = 0.1
# For a file without a spacing: about 0.1 mm on a film that is 300 mm long.
_MOST_PIXELS = 3072
# As a share of the picture's longer side. The skin can fade to black well before it ends.
_MARGIN = 0.025


def crop_breast(
    levels: np.ndarray, spacing_mm: tuple[float, float] | None, tissue: Tissue | None = None
) -> tuple[Picture, float]:
    """The breast without labels, at 0.1 mm or in the source's own pixels where those are coarser.

    Also gives its mean level in 0..1. It never looks at a lesion's position, so the crop cannot give one away.
    """
    tissue = tissue or find_tissue(levels)
    x, y, w, h = cv2.boundingRect(tissue.breast)
    margin, small = _MARGIN * max(tissue.small.shape), np.array(tissue.small.shape[::-1])
    corners = np.clip(np.rint([(x - margin, y - margin), (x + w + margin, y + h + margin)]), 0, small).astype(
        int
    )
    first, last = np.rint(corners * np.divide(levels.shape[::-1], small)).astype(int)
    extent = last - first

    scale = np.minimum(
        1, np.divide(spacing_mm, FINEST_MM) if spacing_mm else _MOST_PIXELS / max(levels.shape)
    )
    width, height = np.maximum(1, np.rint(extent * scale)).astype(int).tolist()
    pixels = resize(levels[first[1] : last[1], first[0] : last[0]], width, height)
    clutter = tissue.clutter[corners[0, 1] : corners[1, 1], corners[0, 0] : corners[1, 0]]
    pixels[cv2.resize(clutter, (width, height), interpolation=cv2.INTER_NEAREST) > 0] = tissue.air_level

    step = extent / (width, height)
    step_x, step_y = (step * (spacing_mm or 1)).tolist()
    frame = Frame((float(first[0]), float(first[1])), (float(step[0]), float(step[1])))
    picture = Picture(pixels, step_x if spacing_mm else None, pixel_aspect=step_y / step_x, frame=frame)
    return picture, tissue.intensity
