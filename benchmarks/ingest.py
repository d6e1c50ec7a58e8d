"""Ingest of full-size JPEG 2000 DICOMs, beside a plain pydicom loop that does the same work."""

import csv
import io
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_voi_lut

from benchmarks.bench import MAMMO_RAY, Bench, seconds_of

WIDTH, HEIGHT, SPACING_MM, WHITE = 3000, 4000, 0.07, 4095
# Encoding costs more than the work that is timed. So only these few pictures are encoded, and each patient
# has many links to one of them: every link is read and decoded in full, and no picture has two patients.
DISTINCT = 10


def breast(seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    inside = np.clip(1 - (columns / (0.8 * WIDTH)) ** 2 - ((rows - HEIGHT / 2) / (0.46 * HEIGHT)) ** 2, 0, 1)
    glands = cv2.resize(random.normal(0, 200, (100, 75)), (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    tissue = inside**0.25 * (2200 + glands + random.normal(0, 25, inside.shape))
    return np.clip(tissue, 0, WHITE).astype(np.uint16)


def write_dicom(file: Path, pixels: np.ndarray, compressed: bool) -> None:
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless if compressed else uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.SOPInstanceUID = uid.generate_uid()
    dataset.Modality, dataset.PhotometricInterpretation, dataset.SamplesPerPixel = "MG", "MONOCHROME2", 1
    dataset.Rows, dataset.Columns, dataset.PixelSpacing = HEIGHT, WIDTH, [SPACING_MM, SPACING_MM]
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 16, 12, 11, 0
    dataset.WindowCenter, dataset.WindowWidth = 2048, 4096
    if compressed:
        stream = imagecodecs.jpeg2k_encode(pixels, 0, codecformat="j2k", bitspersample=12, reversible=True)
    dataset.PixelData = encapsulate([stream]) if compressed else pixels.tobytes()
    dataset.save_as(file, enforce_file_format=True)


def write_manifest(work: Path, count: int, compressed: bool = True) -> Path:
    work /= "jpeg2000" if compressed else "uncompressed"
    (work / "images").mkdir(parents=True, exist_ok=True)
    manifest = work / f"manifest-{count}.csv"
    with manifest.open("w", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["image", "patient_id", "label", "x", "y", "w", "h"])
        for number in range(count):
            patient = number % DISTINCT
            file = work / f"images/{number}.dcm"
            if not file.exists() and number < DISTINCT:
                write_dicom(file, breast(patient), compressed)
            elif not file.exists():
                os.link(work / f"images/{patient}.dcm", file)
            writer.writerow(
                [f"images/{number}.dcm", patient, patient % 2, 700 + number % 500, 1800, 240, 210]
            )
    return manifest


def plain_loop(manifest: Path, out: Path) -> None:
    """Decode, window, crop the breast and the lesion, hash the picture, and write parquet."""
    out.mkdir()
    with manifest.open(newline="") as file:
        rows = list(csv.DictReader(file))
    for start in range(0, len(rows), 16):
        stored = [plain_row(manifest.parent / row["image"], row) for row in rows[start : start + 16]]
        pq.write_table(pa.Table.from_pylist(stored), out / f"{start}.parquet", compression="zstd")


def plain_row(file: Path, row: dict[str, str]) -> dict[str, object]:
    dataset = pydicom.dcmread(io.BytesIO(file.read_bytes()))
    # pydicom's fastest plug-in for these files; its own first choice is slower.
    dataset.pixel_array_options(decoding_plugin="pylibjpeg")
    shown = apply_voi_lut(apply_modality_lut(dataset.pixel_array, dataset), dataset)
    pixels = (shown * (65535 / WHITE)).astype(np.uint16)

    small = cv2.resize(pixels, (192, 256), interpolation=cv2.INTER_AREA)
    _, _, stats, _ = cv2.connectedComponentsWithStats((small > 0.06 * small.max()).astype(np.uint8))
    x, y, w, h = (stats[1 + stats[1:, cv2.CC_STAT_AREA].argmax(), :4] * HEIGHT / 256).astype(int)
    scale = 1024 / max(w, h)
    whole = cv2.resize(pixels[y : y + h, x : x + w], None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)

    x, y, w, h = (int(row[name]) for name in "xywh")
    side = max(4 * max(w, h), round(64 / SPACING_MM))
    left, top = x + (w - side) // 2, y + (h - side) // 2
    lesion = cv2.resize(
        pixels[top : top + side, left : left + side], (640, 640), interpolation=cv2.INTER_AREA
    )
    signature = np.packbits(cv2.dct(cv2.resize(small, (64, 64)).astype(np.float32))[:32, :32] > 0)
    return {**row, "breast": whole.tobytes(), "lesion": lesion.tobytes(), "signature": signature.tobytes()}


def speed(bench: Bench) -> None:
    count = 20 if bench.quick else 500
    manifest, out = write_manifest(bench.folder, count), bench.folder / "ingested"

    def ingested(*program: str) -> tuple[float, str]:
        shutil.rmtree(out, ignore_errors=True)
        return seconds_of(*program, manifest, out)

    sides = {
        "ours": lambda: ingested(*MAMMO_RAY, "ingest", "manifest"),
        "plain": lambda: ingested("-m", "benchmarks.ingest"),
    }
    bench.row(f"Ingest, {count} JPEG 2000 files", sides)


def memory(bench: Bench) -> None:
    for count in (200, 2000):
        # Uncompressed files are the largest to hold, and thousands of them pass in minutes.
        manifest = write_manifest(bench.folder, count, compressed=False)
        bench.row(f"Ingest, {count:,} uncompressed files", {"ours": partial(_watched, manifest)})


def _watched(manifest: Path) -> tuple[float, str]:
    """Seconds, and the peak proportional set size of all processes."""
    out, began, peak = manifest.parent / "ingested", time.perf_counter(), 0
    command = [sys.executable, *MAMMO_RAY, "ingest", "manifest", manifest, out]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(1)
    if process.returncode:
        sys.exit("The ingest failed.")
    seconds = time.perf_counter() - began
    shutil.rmtree(out)
    return seconds, f"peak {peak / 1e9:.2f} GB"


if __name__ == "__main__":
    plain_loop(*map(Path, sys.argv[1:]))
