"""One epoch on far more prepared pixels than the cluster's object stores hold."""

from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
from loopback_site import BUCKET, wait_until
from site_jobs import ONE_FIT, finish, fit_records, scored_once, submit

from mammo_ray.ingestion.building import build_here

SIDE = 128
_CORNERS = [(x, y) for x in (12, 32, 52, 72, 92) for y in (20, 70)]


@dataclass(frozen=True)
class Cost:
    prepared_bytes: int
    trainer_bytes: int
    """The most private memory that the Train worker held."""
    cpu_seconds: float
    """Of the whole job, in all processes, the S3 server's included."""
    steps: int
    scored: int


def _build(folder, lesions):
    rows = []
    for patient in range(lesions // len(_CORNERS)):
        texture = np.random.default_rng(patient).uniform(80, 230, (8, 8))
        cv2.imwrite(folder / f"{patient}.png", np.pad(cv2.resize(texture, (112, 112)), 4).astype(np.uint8))
        case = {"image": f"{patient}.png", "patient_id": f"P{patient}", "label": patient % 2}
        rows += [case | {"x": x, "y": y, "w": 12, "h": 12} for x, y in _CORNERS]
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return build_here("manifest", folder / "manifest.csv", folder / "dataset").location.path


def measure(site, lesions):
    (folder := site.folder() / f"lesions{lesions}").mkdir()
    data, out = BUCKET / f"datasets/{folder.name}", BUCKET / f"runs/{folder.name}"
    site.upload(_build(folder, lesions), data)
    changes = ONE_FIT | {"input.unit": "roi", "input.size": SIDE, "epochs": 1, "training.batch_size": 64}
    usage = [site.usage()]
    job = submit(site, out, changes, {"mammograms": data})
    wait_until(lambda: usage.append(site.usage()) or not site.running(job), "the job", 1500, pause=1)
    finish(site, job)
    (record,) = fit_records(site, out).values()
    return Cost(
        prepared_bytes=2 * lesions * SIDE**2,
        trainer_bytes=max(memory for _, memory in usage),
        cpu_seconds=usage[-1][0] - usage[0][0],
        steps=record["steps"],
        scored=len(scored_once(site, out)),
    )
