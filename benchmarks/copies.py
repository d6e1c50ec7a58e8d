"""How many changed copies the audit catches, and how its time grows.

python -m benchmarks.copies FOLDER [--every N]
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from mammo_ray.datasets.copies import LANDMARK, copy_groups
from mammo_ray.imaging.scan import ImageError
from mammo_ray.imaging.tissue import find_tissue, with_dark_air
from mammo_ray.ingestion.landmarks import landmarks_of
from mammo_ray.ingestion.signatures import SIGNATURE_BYTES, signature_of

RANDOM = np.random.default_rng(0)


def trimmed(pixels: np.ndarray, share: float) -> np.ndarray:
    rows, columns = (max(1, round(share * side)) for side in pixels.shape)
    return pixels[rows:-rows, columns:-columns]


def turned(pixels: np.ndarray, degrees: float) -> np.ndarray:
    height, width = pixels.shape
    return cv2.warpAffine(
        pixels, cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1), (width, height)
    )


CHANGES = {
    "trimmed by 1% on each side": lambda pixels: trimmed(pixels, 0.01),
    "trimmed by 10% on each side": lambda pixels: trimmed(pixels, 0.1),
    "turned by any angle": lambda pixels: turned(pixels, RANDOM.uniform(0, 360)),
    "flipped": np.flipud,
    "padded": lambda pixels: np.pad(pixels, ((0, len(pixels) // 5), (len(pixels) // 4, 0))),
    "resized to 227 x 227": lambda pixels: cv2.resize(pixels, (227, 227), interpolation=cv2.INTER_AREA),
    "inverted": lambda pixels: 255 - pixels,
}


def marks_of(pixels: np.ndarray) -> tuple[bytes, bytes] | None:
    """None where an ingest would refuse the picture."""
    try:
        levels = with_dark_air(pixels.astype(np.uint16) * 257)
    except ImageError:
        return None
    return signature_of(levels), landmarks_of(find_tissue(levels))


def recall(files: list[Path], every: int) -> None:
    """Each copy is also saved as a JPEG of quality 80, and is looked for among all the originals."""
    originals = [marks_of(cv2.imread(file, 0)) for file in files]
    chosen = range(0, len(files), every)
    for name, change in CHANGES.items():
        saved = (
            cv2.imencode(".jpg", change(cv2.imread(files[n], 0)), [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
            for n in chosen
        )
        copies = {
            n: marks
            for n, data in zip(chosen, saved, strict=True)
            if (marks := marks_of(cv2.imdecode(data, 0)))
        }
        firsts = copy_groups(*zip(*originals, *copies.values(), strict=True))
        caught = sum(first == firsts[n] for n, first in zip(copies, firsts[len(files) :], strict=True))
        print(f"{name}: {caught} of {len(chosen)} caught, {len(chosen) - len(copies)} refused", flush=True)


def seconds(count: int) -> float:
    """For random marks, of which one picture in a hundred is a copy."""
    signatures = [RANDOM.bytes(SIGNATURE_BYTES) for _ in range(count)]
    landmarks = [RANDOM.bytes(90 * LANDMARK.itemsize) for _ in range(count)]
    landmarks[1::100] = landmarks[::100]
    began = time.process_time()
    assert len(set(copy_groups(signatures, landmarks))) == count - count // 100
    return time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", help="of 8-bit images; without it, only the time is measured"
    )
    parser.add_argument("--every", type=int, default=1, help="copy only every Nth image")
    options = parser.parse_args()
    if options.folder:
        recall(sorted(options.folder.iterdir()), options.every)
    else:
        for count in (5_000, 50_000):
            print(f"{count:,} pictures: {seconds(count):.1f} s of one core")
