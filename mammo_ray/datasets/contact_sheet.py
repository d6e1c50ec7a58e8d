"""A page of a dataset's pictures, to see at a glance that decoding and cropping went right."""

import cv2
import numpy as np

from mammo_ray.datasets.store import StoredDataset
from mammo_ray.imaging.picture import Picture

_TILE, _CAPTION, _COLUMNS = 160, 22, 8
_PAPER, _BOX = 255, (0, 190, 255)


def contact_sheet(dataset: StoredDataset) -> bytes:
    """A PNG with a row for each class and unit. Lesions are drawn with their box. It shows no ids."""
    rows = []
    names = dataset.samples["label"].map(dict(enumerate(dataset.card.classes))).fillna("no label")
    for name, samples in dataset.samples.groupby(names):
        # Lesions come first, so that each breast is shown above its own lesion.
        samples = samples.sample(frac=1, random_state=0).sort_values(
            "has_lesion", ascending=False, kind="stable"
        )
        chosen = samples.drop_duplicates("image_id").head(_COLUMNS)
        shown = {"cell": ("cells", samples["sample_id"].head(_COLUMNS))}
        if dataset.card.kind == "mammograms":
            lesions = chosen.loc[chosen["has_lesion"], "sample_id"]
            shown = {"image": ("breasts", chosen["image_id"]), "roi": ("lesions", lesions)}
        for unit, (noun, ids) in shown.items():
            if len(ids):
                rows.append(_row(f"{name}: {noun}", list(dataset.read_pictures(unit, ids).values())))
    return cv2.imencode(".png", np.vstack(rows))[1].tobytes()


def _row(caption: str, pictures: list[Picture]) -> np.ndarray:
    row = np.full((_CAPTION + _TILE, _COLUMNS * (_TILE + 2), 3), _PAPER, np.uint8)
    cv2.putText(row, caption, (2, _CAPTION - 6), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA)
    for column, picture in enumerate(pictures):
        tile = _tile(picture)
        left = column * (_TILE + 2)
        row[_CAPTION : _CAPTION + tile.shape[0], left : left + tile.shape[1]] = tile
    return row


def _tile(picture: Picture) -> np.ndarray:
    height, width = np.multiply(picture.pixels.shape, (picture.pixel_aspect, 1))
    scale = _TILE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    grey = cv2.resize((picture.pixels >> 8).astype(np.uint8), size, interpolation=cv2.INTER_AREA)
    tile = cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)
    if picture.lesion_width and picture.lesion_height:
        half = np.array([picture.lesion_width, picture.lesion_height]) * scale / 2
        first, second = np.rint([_TILE / 2 - half, _TILE / 2 + half]).astype(int).tolist()
        cv2.rectangle(tile, first, second, _BOX)
    return tile
