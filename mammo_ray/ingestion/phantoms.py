"""Generated mammograms and cell fields for the demo and for tests. They say nothing about real disease."""

import cv2
import numpy as np

from mammo_ray.ingestion.tables import csv_bytes
from mammo_ray.storage import Location

_HEIGHT, _WIDTH, _SPACING_MM = 224, 176, 0.8
# For each line: the cell's half-length, half-width and brightness against the medium.
_LINES = {"round": (8, 8, 70), "spindle": (16, 5, 45), "flat": (13, 11, -45)}


def write_phantom_mammograms(folder: Location, patients: int, seed: int = 0) -> Location:
    """Two views of one mass for each patient, every second one malignant. Returns the manifest."""
    rows = []
    for patient in range(patients):
        random = np.random.default_rng([seed, patient])
        name, malignant = f"phantom-{seed}-{patient:04d}", patient % 2 == 1
        side, radius = "LR"[random.integers(2)], int(random.integers(10, 15))
        for view in ("CC", "MLO"):
            pixels, (x, y) = _mammogram(random, radius, malignant)
            if side == "R":
                pixels, x = pixels[:, ::-1], _WIDTH - 1 - x
            image = f"images/{name}-{view}.png"
            _write_png(folder / image, pixels)
            row = {
                "image": image,
                "patient_id": name,
                "label": "malignant" if malignant else "benign",
                "sample_id": f"{name}-{view}",
                "lesion_id": f"{name}-mass",
                "laterality": side,
                "view": view,
                **{"x": x - radius, "y": y - radius, "w": 2 * radius + 1, "h": 2 * radius + 1},
                **{"spacing_x_mm": _SPACING_MM, "spacing_y_mm": _SPACING_MM},
                "site": ("north", "south", "west")[patient // 2 % 3],
            }
            rows.append({column: str(value) for column, value in row.items()})
    manifest = folder / "manifest.csv"
    manifest.write_bytes(csv_bytes(rows))
    return manifest


def write_phantom_cells(folder: Location, seed: int = 0) -> Location:
    """Three lines of different shape, with one field from each of five wells. Returns the folder."""
    for index, (line, (length, width, contrast)) in enumerate(_LINES.items()):
        for well in range(1, 6):
            random = np.random.default_rng([seed, index, well])
            field = np.full((192, 256), 128, np.float32)
            for row, column in np.ndindex(3, 4):
                x, y = (64 * np.array([column, row]) + 32 + random.integers(-6, 7, 2)).tolist()
                cv2.ellipse(
                    field, (x, y), (length, width), random.uniform(20, 70), 0, 360, (128 + contrast,), -1
                )
            noisy = cv2.GaussianBlur(field, (0, 0), 1) + random.normal(0, 4, field.shape)
            _write_png(folder / f"{line}/{line}_A{well}_1.png", noisy)
    return folder


def _mammogram(
    random: np.random.Generator, radius: int, malignant: bool
) -> tuple[np.ndarray, tuple[int, int]]:
    rows, columns = np.mgrid[:_HEIGHT, :_WIDTH]
    depth, half_height = random.uniform(0.75, 0.92) * _WIDTH, random.uniform(0.4, 0.47) * _HEIGHT
    inside = np.clip(1 - (columns / depth) ** 2 - ((rows - _HEIGHT / 2) / half_height) ** 2, 0, 1)
    glands = cv2.GaussianBlur(random.normal(0, 1, inside.shape), (0, 0), 3)
    tissue = inside**0.25 * (random.uniform(80, 95) + 60 * glands + random.normal(0, 4, inside.shape))

    x, y = (
        round(random.uniform(0.25, 0.55) * depth),
        round(_HEIGHT / 2 + random.uniform(-0.4, 0.4) * half_height),
    )
    mass = np.zeros(inside.shape, np.float32)
    cv2.circle(mass, (x, y), radius - (2 if malignant else 0), (1,), -1)
    for angle in random.uniform(0, 2 * np.pi, 14 if malignant else 0):
        tip = np.array([x, y]) + random.uniform(1.3, 1.9) * radius * np.array([np.cos(angle), np.sin(angle)])
        cv2.line(mass, (x, y), tip.round().astype(int).tolist(), (1,), 1)
    brightness = random.uniform(110, 150) if malignant else random.uniform(30, 55)
    return tissue + brightness * cv2.GaussianBlur(mass, (0, 0), 0.8 if malignant else 1.5), (x, y)


def _write_png(file: Location, pixels: np.ndarray) -> None:
    file.write_bytes(cv2.imencode(".png", np.clip(pixels, 0, 255).astype(np.uint8))[1].tobytes())
