"""The manual's commands and programs run as written, on generated files, with a tiny network and without Ray.

tests/engine covers the way through Ray, and tests/cluster the jobs.
"""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path
from textwrap import dedent

import pandas as pd
import pytest
import test_collections as collections
from sample_files import codes, mammogram, write_dicom

from benchmarks.without_ray import trials_run_here
from mammo_ray.cli import main
from mammo_ray.datasets.store import open_dataset
from mammo_ray.ingestion.building import build_here
from mammo_ray.ingestion.formats import FORMATS
from mammo_ray.ingestion.phantoms import write_phantom_cells, write_phantom_mammograms
from mammo_ray.storage import Location
from mammo_ray.studies.loading import load_study

ROOT = Path(__file__).parents[2]
IN_ORDER = [
    "README.md",
    *(f"docs/{name}.md" for name in ("datasets", "studies", "statistics", "models", "report")),
]


def steps(page):
    text = page.read_text().replace("\\\n", " ")
    return re.findall(
        r"^ *(mammo-ray \w.*)$|^```python\n((?s:.*?))```|^(    import .*\n(?:    .*\n)*)", text, re.M
    )


def follow(page):
    for command, fenced, indented in steps(page):
        if command.startswith("mammo-ray trains"):
            continue
        if not command:
            exec(dedent(fenced or indented), {})
            continue
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(command, comments=True)[1:])
        assert ended.value.code == 0, command


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, tiny):
    short = tiny | {"epochs": 1, "max_folds": 1, "test_views": 1}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("mammo_ray.workflows.ingest.ingest", build_here)
    monkeypatch.setattr(
        "mammo_ray.workflows.run.load_study", lambda study, own: load_study(study, short | own)
    )


def test_the_manual(tmp_path):
    rows = pd.read_csv(write_phantom_mammograms(Location.of("."), 40).uri)
    rows.assign(birads=2 + rows.index // 2 % 4).to_csv("manifest.csv", index=False)
    shutil.copy("manifest.csv", "cases.csv")
    write_dicom(tmp_path / "new.dcm", codes(mammogram(0, (2400, 2000), 1340, 1960, 100)))
    build_here("cells", write_phantom_cells(Location.of("cell-lines")), "cells")
    build_here("manifest", write_phantom_mammograms(Location.of("hospital"), 40, seed=1), "ours")
    for name in ("cbis", "DATASET"):
        build_here("manifest", "manifest.csv", name)
    with trials_run_here():
        for page in IN_ORDER:
            for name in ("ddsm", "inbreast", "mias", "mixed") if page == "docs/report.md" else ():
                shutil.copytree("runs/first", f"runs/{name}")
            follow(ROOT / page)
    for made in (
        "scores.csv",
        "pictures",
        "model.onnx",
        "runs/recalibrated/run.json",
        "runs/by-dataset/report.html",
    ):
        assert Path(made).exists()


def write_export(folder):
    write_dicom(folder / "IM1", codes(mammogram()), PatientID="4711", ImageLaterality="L")
    pd.DataFrame([{"patient_id": "4711", "laterality": "L", "label": "benign"}]).to_excel(
        "labels.xlsx", index=False
    )


DOWNLOADS = {
    "cbis-ddsm": partial(
        collections.write_cbis, layout="classic", findings=[("Mass", "Training", "P_00001", "CC", "BENIGN")]
    ),
    "ddsm": partial(collections.write_ddsm_case, letter="A", scanner="DBA", number=1),
    "dicom": write_export,
    "folders": partial(collections.write_folders, names=["benign/mdb001.png", "malignant/mdb003.png"]),
    "inbreast": partial(collections.write_inbreast, table="xls"),
    "mias": collections.write_mias,
}


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/collections/*.md")), ids=lambda page: page.stem)
def test_each_collections_page(page, tmp_path):
    source, dataset = shlex.split(steps(page)[0][0])[3:5]
    DOWNLOADS[page.stem](tmp_path / source)
    follow(page)
    assert open_dataset(dataset).card.counts.samples


def test_no_page_and_no_format_is_left_out(capsys):
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md") if steps(page)}
    # tests/plugins follows that page.
    assert pages <= {*IN_ORDER, "docs/extending.md"}
    with pytest.raises(SystemExit):
        main(["ingest", "--help"])
    shown = "".join(capsys.readouterr().out.split())
    assert [name for name in FORMATS if name not in shown] == []
