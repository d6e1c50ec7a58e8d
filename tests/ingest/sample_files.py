"""Small images, DICOM files and manifests for the ingest tests."""

import csv
import os
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from mammo_ray.ingestion.building import build_here

WIDTH, HEIGHT = 150, 220
X, Y, RADIUS = 45, 70, 8
BOX = {"x": X - RADIUS, "y": Y - RADIUS, "w": 2 * RADIUS + 1, "h": 2 * RADIUS + 1}


def real_data(name):
    if not os.environ.get("MAMMO_RAY_TEST_DATA"):
        pytest.skip("MAMMO_RAY_TEST_DATA does not name a folder of real data")
    return Path(os.environ["MAMMO_RAY_TEST_DATA"], name)


def disc(shape=(HEIGHT, WIDTH), x=X, y=Y, radius=RADIUS):
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    return (columns - x) ** 2 + (rows - y) ** 2 <= radius**2


def mammogram(seed=0, shape=(HEIGHT, WIDTH), x=X, y=Y, radius=RADIUS):
    """In 0..1: a noisy half ellipse on black, with one bright disc off centre."""
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    breast = (columns / (0.7 * shape[1])) ** 2 + (rows / shape[0] - 0.5) ** 2 / 0.42**2 < 1
    tissue = breast * np.random.default_rng(seed).normal(0.35, 0.03, shape)
    return np.where(disc(shape, x, y, radius), 0.95, tissue)


def codes(values, bits=12):
    return np.rint(values * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def write_image(file, values, bits=8):
    file.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(file), codes(values, bits))
    return file


def item(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_dicom(file, pixels, bits=12, syntax=uid.ExplicitVRLittleEndian, stream=None, **attributes):
    dataset = item(
        SOPClassUID=uid.DigitalMammographyXRayImageStorageForPresentation,
        SOPInstanceUID=uid.generate_uid(),
        Modality="MG",
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    if pixels is not None:
        dataset.Rows, dataset.Columns = pixels.shape[:2]
        dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
        dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit = 8 * pixels.itemsize, bits, bits - 1
        dataset.PixelRepresentation = int(pixels.dtype.kind == "i")
        dataset.PixelData = encapsulate([stream]) if stream else pixels.tobytes()
    dataset.update(attributes)
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return file


def write_table(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as output:
        writer = csv.DictWriter(output, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
    return file


def write_rows(folder, count, first=0):
    """Images in `folder`, and a sound manifest row for each."""
    rows = []
    for number in range(first, first + count):
        write_image(folder / f"images/{number}.png", mammogram(number))
        label = ("benign", "malignant")[number % 2]
        rows.append({"image": f"images/{number}.png", "patient_id": f"p{number}", "label": label, **BOX})
    return rows


def ingest_rows(folder, rows, name="dataset", **options):
    return build_here("manifest", write_table(folder / f"{name}.csv", rows), folder / name, **options)


def lesion_offset(picture):
    """How far the bright disc's centre lies from the picture's, in pixels."""
    rows, columns = np.nonzero(picture.pixels > 0.65 * 65535)
    middle = (picture.pixels.shape[0] - 1) / 2
    return np.hypot(rows.mean() - middle, columns.mean() - middle)


def assert_lesions_centred(dataset, within=1.0):
    ids = dataset.samples.loc[dataset.samples["has_lesion"], "sample_id"]
    offsets = [lesion_offset(picture) for picture in dataset.read_pictures("roi", ids).values()]
    assert offsets and np.max(offsets) < within


def stored_bytes(dataset):
    """Everything in the dataset's files, with parquet's compression undone."""
    return b"".join(
        repr(file.read_table().drop(columns="pixels", errors="ignore").to_dict()).encode() + file.read_bytes()
        if file.name.endswith(".parquet")
        else file.read_bytes()
        for file in dataset.location.files()
    )
